"""Making `repr`, `len` and `isinstance` treat a symbolic size as they treat the int that eager has in its place."""

from __future__ import annotations

import builtins
import dis
import inspect
import itertools
import re
import sys
from contextlib import contextmanager
from functools import partial
from types import FrameType, ModuleType
from typing import Any, Callable, Iterator

import torch
from torch import Tensor, nn

from hal._torch.patches import Target, patch
from hal.frontend.frames import is_model_code

_MESSAGE_NAMES = re.compile("(?i)assert|check|warn|logg|print|error")
_ENDS_A_STATEMENT = ("POP_", "STORE_", "RETURN_")


@contextmanager
def sizes_as_numbers(model: nn.Module) -> Iterator[None]:
    """Patch `repr`, and the `len` and `isinstance` of the model's own files, while its forward is traced."""
    stand_ins = {"len": _length, "isinstance": _is_instance}

    def stand_in(target: Target) -> Any:
        is_builtin = target.original is getattr(builtins, target.name)  # The file may have a `len` of its own.
        return stand_ins[target.name] if is_builtin else target.original

    with patch("symbolic repr", lambda t: partial(_text, t.original)), patch(
        "symbolic len", stand_in, _files_of(model)
    ):
        yield


def _text(symbolic_text: Callable[[torch.SymInt], str], size: torch.SymInt) -> str:
    """The model may branch on a size's text, so `repr` fixes the size; unless the text is only for a message."""
    caller = sys._getframe(2)  # Past the patch's wrapper.
    return repr(int(size)) if is_model_code(caller) and not _is_message(caller) else symbolic_text(size)


def _is_message(frame: FrameType) -> bool:
    """Whether the running statement seems to build a message, by the names that it has used so far."""
    earlier = [each for each in dis.get_instructions(frame.f_code) if each.offset < frame.f_lasti]
    statement = itertools.takewhile(lambda each: not each.opname.startswith(_ENDS_A_STATEMENT), reversed(earlier))
    names = (each.argval for each in statement if each.opname in ("LOAD_GLOBAL", "LOAD_ATTR", "LOAD_METHOD"))
    return any(map(_MESSAGE_NAMES.search, names))


def _files_of(model: nn.Module) -> list[ModuleType]:
    """The Python modules, outside torch, that define the model's classes and the functions that it holds."""
    functions = [value for module in model.modules() for value in vars(module).values() if inspect.isfunction(value)]
    classes = [cls for module in model.modules() for cls in type(module).__mro__[:-1]]
    names = {each.__module__ for each in (*classes, *functions)}
    return [sys.modules[name] for name in names if name in sys.modules and name.partition(".")[0] != "torch"]


def _is_instance(value: Any, kinds: Any) -> bool:
    return isinstance(value, kinds) or (isinstance(value, torch.SymInt) and isinstance(0, kinds))


def _length(value: Any) -> Any:
    """`len`, but symbolic. The built-in function would fix the size at the example's value."""
    return value.shape[0] if isinstance(value, Tensor) and value.dim() else len(value)
