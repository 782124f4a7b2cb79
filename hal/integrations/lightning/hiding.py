"""Hiding the trainer from compiled code, which would keep the first value that it read, such as the epoch."""

from __future__ import annotations

import threading
from contextlib import ExitStack, contextmanager
from typing import Any, Iterator, NoReturn

from lightning.pytorch import LightningModule
from torch import nn

from hal._torch.patches import patched_attributes

WAS_USED = threading.Event()
"""Set when forward uses a placeholder. It is not the placeholder's attribute, since hal's runs undo such writes."""


class _Hidden:
    """A placeholder for the trainer. Any use raises, and sets `WAS_USED`."""

    __slots__ = ()

    def __getattr__(self, name: str) -> NoReturn:
        if name.startswith("__"):
            raise AttributeError(name)
        WAS_USED.set()
        raise RuntimeError(f"forward reads trainer.{name}")

    def __deepcopy__(self, memo: Any) -> _Hidden:
        return self


class _HiddenIndex:
    """The same for a batch's index."""

    def _refuse(self, *arguments: Any) -> NoReturn:
        WAS_USED.set()
        raise RuntimeError("the step reads the batch's index")

    __bool__ = __index__ = __format__ = __eq__ = __ne__ = __lt__ = __le__ = __gt__ = __ge__ = _refuse
    __add__ = __radd__ = __sub__ = __mul__ = __rmul__ = __truediv__ = __floordiv__ = __mod__ = _refuse


HIDDEN, HIDDEN_INDEX = _Hidden(), _HiddenIndex()


@contextmanager
def trainer_hidden(module: nn.Module) -> Iterator[None]:
    """Hide the trainer from each `LightningModule` in `module`. Afterwards `WAS_USED` says whether any used it."""
    WAS_USED.clear()
    with ExitStack() as stack:
        for each in (each for each in module.modules() if isinstance(each, LightningModule)):
            stack.enter_context(patched_attributes(each, {"_trainer": HIDDEN}))
        yield
