"""The model's own methods, such as `encode`: their Python runs as it is, and each forward in them is compiled."""

from __future__ import annotations

import functools
import inspect
import threading
import warnings
from collections import Counter
from contextlib import closing, contextmanager, nullcontext
from types import MethodType
from typing import Any, Callable, ContextManager, Generator, Iterable, Iterator

from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from hal._torch.eager import HOOK_TABLES, without_function_mode
from hal.api.reaching import may_reach_forward
from hal.errors import HalWarning, UncompiledMethodError, closed_error
from hal.frontend.calls import has_own_call
from hal.frontend.shadow import slots
from hal.frontend.tensors import storage_of
from hal.frontend.tree import slot_names
from hal.integrations.transformers.compiled import CompiledSteps
from hal.integrations.transformers.generating import Generating, is_loop_helper
from hal.integrations.transformers.generation import Generation
from hal.integrations.transformers.wrappers import generates, path_to_generator
from hal.jobs.train.router import Trainable
from hal.stages import interruptible
from hal.threads import on_threads

_DESCRIPTORS = (functools.partialmethod, functools.singledispatchmethod)
_ONLY_COPY = ("to", "type_as", "cpu", "clone", "__deepcopy__", "__get__")
_SMALL = 2**18
"""The most elements, as in one row of logits, for which an operator between decode steps gets one thread."""

_lock = threading.RLock()
_running: Counter[Any] = Counter()
"""The number of running methods, by program. A method such as `generate` calls its program many times."""
_closing: set[Any] = set()


def attribute_of(model: nn.Module, name: str, forward: Callable[..., Any], backend: str, program: Any) -> Any:
    """The model's attribute. A method is wrapped, so that it calls the compiled `forward` and not the model's.

    Inside transformers' `generate`, such calls go to the prefill and decode programs of `program`.
    """
    value, member = getattr(model, name), inspect.getattr_static(model, name, None)
    cls: Any = type(model)
    if inspect.ismethod(value) and value.__self__ is model:
        bind = value.__func__.__get__
        if not (may_reach_forward(cls, value.__func__) or is_loop_helper(value)):
            if isinstance(program, Trainable):  # Trainers call such methods to set a model up.
                return _watched(value, Watch(model, forward, name, backend))
            raise _refusal(name, "would run the uncompiled model: it never calls forward", backend)
    elif isinstance(member, _DESCRIPTORS) and may_reach_forward(cls, member.func):
        bind = member.__get__
    else:
        return value

    @functools.wraps(value)
    def run(*args: Any, **kwargs: Any) -> Any:
        watch, path = Watch(model, forward, name, backend), path_to_generator(model)
        if generates(model):
            watch.generation = Generation(path[-1], CompiledSteps(program, forward, watch.paused))
        proxy, is_generate = _proxy_of(watch, path), watch.generation is not None and name == "generate"
        is_loop = is_generate and len(path) == 1 and name not in vars(model)
        with _kept_open(program), interruptible() if is_generate else nullcontext(), watch:
            result = (Generating.generate.__get__ if is_loop else bind)(proxy, type(proxy))(*args, **kwargs)
        if inspect.isgenerator(result):
            return watch.around(result, _kept_open(program))
        watch.check()
        return model if result is proxy else result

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
    """Observes one call of a method: whether it ran compiled code, and whether it also computed with weights."""

    def __init__(self, model: nn.Module, forward: Callable[..., Any], name: str, backend: str) -> None:
        super().__init__()
        self.model, self._forward, self._name, self._backend = model, forward, name, backend
        self._tensors = [slot.tensor for slot in slots(model).values()]  # Kept, so that no address is used again.
        self._weights = {*map(storage_of, self._tensors)} - {0}
        self._compiled, self.uncompiled = False, ""
        self.generation: Generation | None = None

    def paused(self) -> ContextManager[None]:
        """Stop observing while compiled code runs."""
        self._compiled = True
        return without_function_mode(self)

    def call(self, args: Any, kwargs: Any) -> Any:
        """The model's `__call__`, compiled."""
        with self.paused():
            return (self.generation.forward if self.generation else self._forward)(*args, **kwargs)

    def call_forward(self, args: Any, kwargs: Any) -> Any:
        """The model's `forward`. The compiled `__call__` is the same only if the model has no hooks."""
        if any(vars(self.model)[table] for table in HOOK_TABLES) or has_own_call(self.model):
            problem = "calls forward directly, which skips the model's hooks or __call__, and those are compiled in"
            raise _refusal(self._name, problem, self._backend)
        return self.call(args, kwargs)

    def around(self, generator: Generator[Any, Any, Any], scope: ContextManager[None]) -> Generator[Any, Any, Any]:
        """Watch a generator that the method returned, since its code runs later. `scope` lasts until it ends."""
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
    """The proxy's `forward`. As a data descriptor, it also hides a forward that was set on the instance."""

    def __get__(self, proxy: Any, cls: Any) -> Any:
        @functools.wraps(cls.__bases__[-1].forward)
        def forward(self: Any, /, *args: Any, **kwargs: Any) -> Any:
            return self._hal_watch.call_forward(args, kwargs)

        return forward if proxy is None else MethodType(forward, proxy)

    def __set__(self, proxy: Any, value: Any) -> None:
        vars(proxy)["forward"] = value


class _Proxy:
    """The `self` of a method. It shares the model's attributes, and subclasses its class so that `super()` works."""

    __slots__ = ()
    _hal_watch: Watch
    _hal_path: list[nn.Module]
    """The module that it stands for, and any inside that, down to the one that generates."""
    forward = _Forward()

    def __init_subclass__(cls) -> None:
        """Skips the hook of the model's class, which may register its subclasses."""

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        return self._hal_watch.call(args, kwargs)

    def __getattr__(self, name: str) -> Any:
        found, path = super().__getattr__(name), self._hal_path  # type: ignore[misc]
        return _proxy_of(self._hal_watch, path[1:]) if len(path) > 1 and found is path[1] else found

    def __reduce_ex__(self, protocol: Any) -> Any:
        return next, (iter(self._hal_path),)  # Copy or pickle the model itself.

    def __del__(self) -> None:
        """Skips the model's own finalizer, since the model outlives its proxy."""


def _proxy_of(watch: Watch, path: list[nn.Module]) -> Any:
    model = path[0]
    cls: Any = type(model)
    proxy = object.__new__(_proxy_class(cls, watch.generation is not None and len(path) == 1))
    attributes = {name: getattr(model, name) for name in slot_names(cls) if hasattr(model, name)}
    attributes.update(__dict__=vars(model), _hal_watch=watch, _hal_path=path, _hal_generation=watch.generation)
    for name, value in attributes.items():
        object.__setattr__(proxy, name, value)
    return proxy


@functools.lru_cache(maxsize=256)
def _proxy_class(cls: Any, generating: bool) -> Any:
    members = {"__slots__": ("_hal_watch", "_hal_path", "_hal_generation"), "__module__": cls.__module__}
    return type(cls)(cls.__name__, (_Proxy, *[Generating] * generating, cls), members)


@contextmanager
def _kept_open(program: Any) -> Iterator[None]:
    """Keep the program open during a method. If `close` is called meanwhile, the last method to end closes it."""
    with _lock:
        if program in _closing:
            raise closed_error()
        _running[program] += 1
    try:
        yield
    finally:
        with _lock:
            _running[program] -= 1
            must_close = not _running[program] and program in _closing
            if not _running[program]:
                del _running[program]
        if must_close:
            try:
                program.close()
            finally:
                _closing.discard(program)


def close_when_idle(program: Any) -> bool:
    """Close the program now and return True; or, if methods are running, once they have ended."""
    with _lock:
        if program in _running:
            _closing.add(program)
            return False
    program.close()
    return True
