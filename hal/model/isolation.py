"""Running a model for hal's own ends, so that neither the caller nor another thread can tell."""

from __future__ import annotations

import gc
import os
import random
import threading
from contextlib import ExitStack, contextmanager
from typing import Any, Callable, ContextManager, Iterator, Sequence

import numpy
import torch

from hal import torch_internals
from hal.model.context import without_autocast
from hal.stages import interruptible
from hal.toolchain.precision import without_tf32

_lock = threading.RLock()
_own = threading.local()
_RETRY_SECONDS = 0.05
_ALLOCATIONS = 50_000
_FILLS = ("bernoulli_", "normal_", "uniform_", "exponential_")


def alone() -> ContextManager[Any]:
    """One thread at a time compiles, or runs a model in parts: both patch names that all threads see.

    It comes before a model's own lock, since either may call a compiled model.
    """
    return _lock


@contextmanager
def alone_with(lock: threading.RLock) -> Iterator[None]:
    """Alone, and holding `lock`. Its holder may first need to be alone itself, for a compiled model inside its own."""
    while True:
        with alone():
            if lock.acquire(timeout=_RETRY_SECONDS):
                try:
                    yield
                finally:
                    lock.release()
                return
        with lock:
            pass


@contextmanager
def isolated() -> Iterator[None]:
    """Alone, with no gradients, no autocast or inference mode from the caller, and random generators of its own."""
    with alone(), ExitStack() as stack:
        for manager in (torch.inference_mode(False), torch.no_grad(), without_autocast()):
            stack.enter_context(manager)
        if not is_isolated():
            stack.enter_context(interruptible())
            stack.enter_context(torch_internals.without_saved_tensor_hooks())
            if torch.cuda.is_initialized():
                stack.enter_context(without_tf32())
            _isolate_globals(stack)
        yield


def _isolate_globals(stack: ExitStack) -> None:
    """Saving and restoring the global generators, as torch's tracer does, would repeat other threads' numbers."""
    if threading.active_count() == 1:  # Then it is safe, and also covers code that gets past the stand-ins.
        stack.callback(torch.default_generator.set_state, torch.default_generator.get_state())
        stack.callback(random.setstate, random.getstate())
        stack.callback(numpy.random.set_state, numpy.random.get_state())
    # Tracing makes so many objects that the usual threshold has the collector walk all of torch again and again.
    if 0 < gc.get_threshold()[0] < _ALLOCATIONS:
        stack.callback(gc.set_threshold, *gc.get_threshold())
        gc.set_threshold(_ALLOCATIONS)
    stack.callback(vars(_own).clear)
    vars(_own).update(active=True, generators={}, host_draws=0)
    python, array = random.Random(0), numpy.random.RandomState(0)
    for module, generator in ((random, python), (numpy.random, array)):
        for name in set(module.__all__).intersection(dir(generator)):
            stack.enter_context(for_this_thread(module, name, _counted(getattr(generator, name))))
    stack.enter_context(patched(torch.random, "default_generator", _DefaultGenerator()))
    for name in ("set_rng_state", "manual_seed_all"):
        stack.enter_context(for_this_thread(torch.cuda, name, lambda *args, **kwargs: None))
    if hasattr(torch.backends, "mha"):  # The fused attention of torch.nn is not what a tracer sees.
        stack.enter_context(for_this_thread(torch.backends.mha, "get_fastpath_enabled", lambda: False))
        torch_internals.constant_for_dynamo(torch.backends.mha.get_fastpath_enabled)


class OwnRandomNumbers(torch_internals.OperatorMode):
    """Inside `isolated`, makes operators draw from this thread's generators. `drew` says whether any did."""

    drew = False

    def call(self, op: Any, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
        if torch.Tag.nondeterministic_seeded not in getattr(op, "tags", ()) or torch_internals.is_tracing():
            return op(*args, **kwargs)
        given = {name: value for name, value, _ in torch_internals.arguments_of(op, args, kwargs)}
        if op is torch.ops.aten.native_dropout.default and given["train"] is not False and 0 < given["p"] < 1:
            blank = torch.empty_like(args[0], dtype=torch.bool)  # A GPU's own kernel takes no generator.
            kept = self.call(torch.ops.aten.bernoulli_.float, (blank, 1 - given["p"]), {})
            return args[0] * kept / (1 - given["p"]), kept
        if "generator" not in given:
            return torch_internals.run_kernel(op, args, kwargs, self)
        if given["generator"] is None:
            self.drew = True
            device = next((v.device for v in args if isinstance(v, torch.Tensor)), given.get("device") or "cpu")
            kwargs = {**kwargs, "generator": own_generator(str(device))}
            if op.overloadpacket.__name__ in _FILLS and not args[0].is_complex():
                # So that runs in other precisions, or with other strides, meet the same numbers.
                blank = torch.empty(args[0].shape, dtype=torch.float32, device=device)
                return args[0].copy_(op(blank, *args[1:], **kwargs))
        return op(*args, **kwargs)


def is_isolated() -> bool:
    """Whether this thread is inside `isolated`."""
    return bool(getattr(_own, "active", False))


def own_generator(device: str = "cpu") -> torch.Generator:
    """Inside `isolated`, the generator that stands in for a device's default one."""
    generators: dict[str, torch.Generator] = _own.generators
    return generators.get(device) or generators.setdefault(device, torch.Generator(device).manual_seed(0))


def reseed(seed: int) -> None:
    """Inside `isolated`, seed this thread's torch generators."""
    for generator in _own.generators.values():
        generator.manual_seed(seed)


def host_draws() -> int:
    """Inside `isolated`, how often this thread has called Python's or NumPy's random functions."""
    return int(_own.host_draws)


def _counted(function: Callable[..., Any]) -> Callable[..., Any]:
    def draw(*args: Any, **kwargs: Any) -> Any:
        _own.host_draws += 1
        return function(*args, **kwargs)

    return draw


class _DefaultGenerator:
    """What `torch.manual_seed` and `torch.set_rng_state` act on."""

    def __getattr__(self, name: str) -> Any:
        return getattr(own_generator() if is_isolated() else torch.default_generator, name)


def for_this_thread(owner: Any, name: str, replacement: Callable[..., Any]) -> Any:
    """Like `patched`, for a function. Threads outside `isolated` still get the original."""
    original = getattr(owner, name)

    def dispatch(*args: Any, **kwargs: Any) -> Any:
        return (replacement if is_isolated() else original)(*args, **kwargs)

    return patched(owner, name, dispatch)


@contextmanager
def patched(owner: Any, name: str, value: Any) -> Iterator[None]:
    """Replace an attribute for a while."""
    original = vars(owner).get(name)
    try:
        setattr(owner, name, value)
        yield
    finally:
        if original is not None:
            setattr(owner, name, original)
        elif name in vars(owner):
            delattr(owner, name)


@contextmanager
def patched_attributes(module: torch.nn.Module, values: dict[str, Any]) -> Iterator[None]:
    """Likewise, past the module's own `__setattr__`."""
    attributes = vars(module)
    originals = {name: attributes[name] for name in values if name in attributes}
    try:
        attributes.update(values)
        yield
    finally:
        for name in values.keys() - originals.keys():
            attributes.pop(name, None)
        attributes.update(originals)


def _after_fork() -> None:
    global _lock
    _lock = threading.RLock()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_after_fork)
