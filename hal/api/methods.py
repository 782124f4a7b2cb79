"""The model's own methods, such as `encode`: their Python runs as it is, and each forward in them is compiled."""

from __future__ import annotations

import dis
import functools
import inspect
import warnings
from types import CodeType, MethodType
from typing import Any, Callable, Iterator

from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from hal.errors import ExecutionError, HalWarning
from hal.torch_internals import HOOK_TABLES, tree_flatten, without_function_mode

_ENTRIES = ("forward", "__call__")
_ONLY_LOOK = ("getattr", "hasattr", "setattr", "isinstance", "type", "len", "id", "vars", "super", "repr", "str")


class UncompiledMethodError(ExecutionError, AttributeError):
    """A method of the model was asked for, which would run uncompiled. `hasattr` takes it as absent."""

    code = "uncompiled-method"


def compiled_method(model: nn.Module, name: str, forward: Callable[..., Any], backend: str) -> Callable[..., Any]:
    """The method, with `forward` in the place of the model's own. Raises if it could not reach that."""
    method = getattr(model, name)
    cls: Any = type(model)

    def refusal(problem: str) -> UncompiledMethodError:
        help = f"call the compiled model itself; or .original.{name}(), if eager is what you want"
        return UncompiledMethodError(f"{name}() {problem}", help=help, backend=backend, stage="run")

    if not _may_reach_forward(cls, method.__func__):
        raise refusal("would run the uncompiled model: it never calls forward, which is what hal compiles")

    @functools.wraps(method)
    def run(*args: Any, **kwargs: Any) -> Any:
        watch = _Watch(forward)
        stand_in: Any = object.__new__(_stand_in_class(cls))
        object.__setattr__(stand_in, "__dict__", vars(model))
        object.__setattr__(stand_in, "_hal_watch", watch)
        with watch:
            result = MethodType(method.__func__, stand_in)(*args, **kwargs)
        if watch.uncompiled and not watch.compiled:
            raise refusal("ran the uncompiled model: it did not call forward, which is what hal compiles")
        if watch.uncompiled:
            message = f"{name}() also computes with weights outside forward, in PyTorch: {watch.uncompiled}"
            warnings.warn(HalWarning(message, code="uncompiled-method", help="move that into forward"), stacklevel=2)
        return model if result is stand_in else result

    return run


class _Watch(TorchFunctionMode):
    """For one call of a method: whether it ran compiled code, and the first function that took a weight outside."""

    def __init__(self, forward: Callable[..., Any]) -> None:
        super().__init__()
        self._forward = forward
        self.compiled, self.uncompiled = False, ""

    def forward(self, *args: Any, **kwargs: Any) -> Any:
        self.compiled = True
        with without_function_mode(self):
            return self._forward(*args, **kwargs)

    def __torch_function__(self, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = function(*args, **(kwargs or {}))
        if not self.uncompiled and isinstance(result, (Tensor, tuple)) and len(args) + len(kwargs or ()) > 1:
            tensors = [leaf for leaf in tree_flatten((args, kwargs))[0] if isinstance(leaf, Tensor)]
            # With a weight alone it is a move, a cast or a look; and `x.to(weight)` only asks for its type.
            computes = len(tensors) > 1 and function not in (Tensor.to, Tensor.type_as)
            if computes and any(isinstance(tensor, nn.Parameter) for tensor in tensors):
                self.uncompiled = getattr(function, "__name__", str(function))
        return result


@functools.lru_cache(maxsize=256)
def _stand_in_class(cls: Any) -> Any:
    """A subclass, so that `super()` and `isinstance` work. Its instances share the model's own attributes."""

    def forward(self: Any) -> Callable[..., Any]:
        if any(vars(self)[table] for table in HOOK_TABLES):
            message = "a method calls forward() itself, which skips the model's hooks, and the compiled one has them"
            raise ExecutionError(message, code="uncompiled-method", help="remove the hooks, or call self(...)")
        return functools.update_wrapper(functools.partial(self._hal_watch.forward), MethodType(cls.forward, self))

    def call(self: Any, /, *args: Any, **kwargs: Any) -> Any:
        return self._hal_watch.forward(*args, **kwargs)

    members = {"__slots__": ("_hal_watch",), "__module__": cls.__module__, "__call__": call}
    return type(cls)(cls.__name__, (cls,), {**members, "forward": property(forward)})


@functools.lru_cache(maxsize=4096)
def _may_reach_forward(cls: type, function: Any) -> bool:
    """Whether it, or a method that it names, calls `self` or `self.forward`, or hands `self` to other code."""
    pending = [function]
    seen: set[str] = set()
    while pending:
        code = getattr(inspect.unwrap(pending.pop()), "__code__", None)
        if code is None or not code.co_argcount:  # A decorator that takes *args hides what it does.
            return True
        for name in set(_uses(code, code.co_varnames[0])) - seen:
            if name in _ENTRIES:
                return True
            seen.add(name)
            members = [vars(base).get(name) for base in cls.__mro__ if not base.__module__.startswith("torch.nn")]
            pending += filter(inspect.isfunction, members)
    return False


def _uses(code: CodeType, variable: str) -> Iterator[str]:
    """The attributes that code takes from a variable or from `super()`; and "__call__" for any other use of it."""
    steps = [each for each in dis.get_instructions(code) if each.opname != "EXTENDED_ARG"]
    for before, step, after in zip([steps[0], *steps], steps, steps[1:]):
        names = step.argval if isinstance(step.argval, tuple) else (step.argval,)  # Newer Pythons load two at once.
        if ("LOAD_FAST" in step.opname or step.opname == "LOAD_DEREF") and variable in names:
            if ("ATTR" in after.opname or after.opname == "LOAD_METHOD") and names[-1] == variable:
                yield after.argval
            elif before.argval not in _ONLY_LOOK and variable not in code.co_cellvars * (step.opname != "LOAD_DEREF"):
                yield "__call__"
    if "super" in code.co_names or "getattr" in code.co_names:
        yield from (name for name in (*code.co_names, *code.co_consts) if isinstance(name, str))
    for inner in code.co_consts:
        if isinstance(inner, CodeType) and variable in inner.co_freevars:
            yield from _uses(inner, variable)
