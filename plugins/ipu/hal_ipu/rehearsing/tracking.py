"""Following which of a model's modules is running."""

from __future__ import annotations

import functools
from contextlib import ExitStack, contextmanager
from typing import Any, Callable, Iterator

from torch import nn


class Tracker:
    """Modules go by their names in the model."""

    def __init__(self) -> None:
        self.calls: list[str] = []
        self.direct: set[str] = set()
        """The modules whose `forward` was called directly, which runs none of their hooks."""
        self.inside = [""]
        """The modules that are running, from the outermost on."""

    @property
    def current(self) -> str:
        """The innermost module that is running."""
        return self.inside[-1]

    @contextmanager
    def following(self, model: nn.Module) -> Iterator[None]:
        """Track the modules in calls of the model that are made inside the block."""
        with ExitStack() as stack:
            for name, module in model.named_modules():
                entering = functools.partial(self._enter, name)
                stack.callback(module.register_forward_pre_hook(entering, prepend=True).remove)
                stack.callback(module.register_forward_hook(self._leave).remove)
                stack.callback(wrap_forward(module, functools.partial(self._forward, name)))
            yield

    def _enter(self, name: str, *arguments: Any) -> None:
        self.inside.append(name)
        self.calls.append(name)

    def _leave(self, *arguments: Any) -> None:
        self.inside.pop()

    def _forward(self, name: str, forward: Callable[[], Any]) -> Any:
        if self.current == name:
            return forward()
        self.direct.add(name)
        self._enter(name)
        try:
            return forward()
        finally:
            self._leave()


def wrap_forward(module: nn.Module, around: Callable[[Callable[[], Any]], Any]) -> Callable[[], None]:
    """Have each call of the module's `forward` go through `around`. Returns a function that undoes this."""
    attributes, forward = vars(module), module.forward
    own = {name: value for name, value in attributes.items() if name == "forward"}

    @functools.wraps(forward)
    def wrapper(*args: Any, **kwargs: Any) -> Any:
        return around(lambda: forward(*args, **kwargs))

    def undo() -> None:
        del attributes["forward"]
        attributes.update(own)

    attributes["forward"] = wrapper
    return undo
