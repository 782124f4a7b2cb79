"""The model's own methods, such as `encode`: their Python runs as it is, and each forward in them is compiled."""

from __future__ import annotations

import functools
import inspect
import warnings
from contextlib import closing, nullcontext
from types import MethodType
from typing import Any, Callable, ContextManager, Generator, Iterable

from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from hal._torch.eager import HOOK_TABLES, without_function_mode
from hal.api.closing import kept_open
from hal.api.reaching import may_reach_forward
from hal.errors import HalWarning, UncompiledMethodError
from hal.frontend.calls import has_own_call
from hal.frontend.shadow import slots
from hal.frontend.tensors import storage_of
from hal.frontend.tree import slot_names
from hal.integrations.transformers.engine import GenerationEngine
from hal.integrations.transformers.generating import Generating, Generation, generates, is_loop_helper
from hal.jobs.train.router import Trainable
from hal.stages import interruptible
from hal.threads import on_threads

_DESCRIPTORS = (functools.partialmethod, functools.singledispatchmethod)
_ONLY_COPY = ("to", "type_as", "cpu", "clone", "__deepcopy__", "__get__")
_SMALL = 2**18
"""Elements, as in one row of logits."""


def attribute_of(model: nn.Module, name: str, forward: Callable[..., Any], backend: str, program: Any) -> Any:
    """The model's attribute. If it is a method, `forward` takes the place of the model's own in it.

    Inside transformers' `generate`, the steps of `program` do.
    """
    value, member = getattr(model, name), inspect.getattr_static(model, name, None)
    cls: Any = type(model)
    if inspect.ismethod(value) and value.__self__ is model:
        bind = value.__func__.__get__
        if not (may_reach_forward(cls, value.__func__) or is_loop_helper(value)):
            if isinstance(program, Trainable):  # Trainers set a model up by such methods.
                return _watched(value, Watch(model, forward, name, backend))
            raise _refusal(name, "would run the uncompiled model: it never calls forward", backend)
    elif isinstance(member, _DESCRIPTORS) and may_reach_forward(cls, member.func):
        bind = member.__get__
    else:
        return value

    @functools.wraps(value)
    def run(*args: Any, **kwargs: Any) -> Any:
        watch = Watch(model, forward, name, backend)
        if generates(model):
            watch.generation = Generation(model, GenerationEngine(program, forward, watch.paused))
        stand_in = _stand_in(watch)
        is_loop = watch.generation is not None and name == "generate" and name not in vars(model)
        with kept_open(program), interruptible() if is_loop else nullcontext(), watch:
            result = (Generating.generate.__get__ if is_loop else bind)(stand_in, type(stand_in))(*args, **kwargs)
        if inspect.isgenerator(result):
            return watch.around(result, kept_open(program))
        watch.check()
        return model if result is stand_in else result

    return run


def _watched(method: Callable[..., Any], watch: Watch) -> Callable[..., Any]:
    @functools.wraps(method)
    def run(*args: Any, **kwargs: Any) -> Any:
        with watch:
            result = method(*args, **kwargs)
        watch.warn()
        return result

    return run


def _refusal(name: str, problem: str, backend: str) -> UncompiledMethodError:
    help = f"call the compiled model itself; or .original.{name}(), if eager is what you want"
    return UncompiledMethodError(f"{name}() {problem}", help=help, backend=backend, stage="run")


class Watch(TorchFunctionMode):
    """For one call of a method: whether it ran compiled code, and whether it computed with weights outside that."""

    def __init__(self, model: nn.Module, forward: Callable[..., Any], name: str, backend: str) -> None:
        super().__init__()
        self.model, self._forward, self._name, self._backend = model, forward, name, backend
        self._weights = {storage_of(slot.tensor) for slot in slots(model).values()} - {0}
        self._compiled, self.uncompiled = False, ""
        self.generation: Generation | None = None

    def paused(self) -> ContextManager[None]:
        """Around compiled work."""
        self._compiled = True
        return without_function_mode(self)

    def call(self, args: Any, kwargs: Any) -> Any:
        """The model's `__call__`, compiled."""
        with self.paused():
            return (self.generation.forward if self.generation else self._forward)(*args, **kwargs)

    def call_forward(self, args: Any, kwargs: Any) -> Any:
        """The model's `forward`. The compiled `__call__` can stand for it only if the model has no hooks."""
        if any(vars(self.model)[table] for table in HOOK_TABLES) or has_own_call(self.model):
            problem = "calls forward directly, which skips the model's hooks or __call__, and those are compiled in"
            raise _refusal(self._name, problem, self._backend)
        return self.call(args, kwargs)

    def around(self, generator: Generator[Any, Any, Any], scope: ContextManager[None]) -> Generator[Any, Any, Any]:
        """Watch a generator that the method returned, since its code runs later. `scope` surrounds all of its run."""
        sent = None
        with scope, closing(generator):
            while True:
                try:
                    with self:
                        item = generator.send(sent)
                except StopIteration as stop:
                    return stop.value
                self.check()
                sent = yield item

    def check(self) -> None:
        """Raise or warn, if some of the work ran in PyTorch."""
        if self.uncompiled and not self._compiled:
            raise _refusal(self._name, "ran the uncompiled model: it did not call forward", self._backend)
        self.warn()

    def warn(self) -> None:
        """Warn if some of the work ran in PyTorch."""
        if self.uncompiled:
            message = f"{self._name}() also computes with weights outside forward, in PyTorch: {self.uncompiled}"
            warnings.warn(HalWarning(message, code="uncompiled-method", help="move that into forward"), stacklevel=4)

    def __torch_function__(self, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        tensors = _tensors((*args, *kwargs.values()))
        # OpenMP's workers would go on spinning, on the cores that the next step needs.
        if self.generation and self.generation.active and all(tensor.numel() <= _SMALL for tensor in tensors):
            result = on_threads(1, function, *args, **kwargs)
        else:
            result = function(*args, **kwargs)
        if isinstance(result, (Tensor, tuple)) and not self._weights.isdisjoint(map(storage_of, tensors)):
            name = getattr(function, "__name__", "")
            only_copies = name in _ONLY_COPY or name.startswith("new_") or name.endswith("_like")
            if not (self.uncompiled or only_copies or self._weights.issuperset(map(storage_of, _tensors((result,))))):
                self.uncompiled = name
        return result


def _tensors(values: Iterable[Any]) -> list[Tensor]:
    """The tensors in nested containers. This runs for every operator, for which pytree is too slow."""
    found = []
    for value in values:
        if isinstance(value, Tensor):
            found.append(value)
        elif isinstance(value, (tuple, list, dict)):
            found += _tensors(value.values() if isinstance(value, dict) else value)
    return found


class _Forward:
    """As a data descriptor, it also comes before a forward that was set on the instance."""

    def __get__(self, stand_in: Any, cls: Any) -> Any:
        @functools.wraps(cls.__bases__[-1].forward)
        def forward(self: Any, /, *args: Any, **kwargs: Any) -> Any:
            return self._hal_watch.call_forward(args, kwargs)

        return forward if stand_in is None else MethodType(forward, stand_in)

    def __set__(self, stand_in: Any, value: Any) -> None:
        vars(stand_in)["forward"] = value


class _StandIn:
    """`self`, in a method. It shares the model's attributes, and derives from its class, so that `super()` works."""

    __slots__ = ()
    _hal_watch: Watch
    forward = _Forward()

    def __init_subclass__(cls) -> None:
        """Skips the hook of the model's class, which may register its subclasses."""

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        return self._hal_watch.call(args, kwargs)

    def __reduce_ex__(self, protocol: Any) -> Any:
        return next, (iter([self._hal_watch.model]),)  # A copy is one of the model itself.

    def __del__(self) -> None:
        """Skips the model's own finalizer, since the model outlives its stand-in."""


def _stand_in(watch: Watch) -> Any:
    model = watch.model
    cls: Any = type(model)
    stand_in = object.__new__(_stand_in_class(cls, watch.generation is not None))
    in_slots = {name: getattr(model, name) for name in slot_names(cls) if hasattr(model, name)}
    for name, value in {
        **in_slots,
        "__dict__": vars(model),
        "_hal_watch": watch,
        "_hal_generation": watch.generation,
    }.items():
        object.__setattr__(stand_in, name, value)
    return stand_in


@functools.lru_cache(maxsize=256)
def _stand_in_class(cls: Any, generating: bool) -> Any:
    members = {"__slots__": ("_hal_watch", "_hal_generation"), "__module__": cls.__module__}
    return type(cls)(cls.__name__, (_StandIn, *[Generating] * generating, cls), members)
