"""Confining a trace to its thread. torch's tracers patch Python and set flags for the whole process."""

from __future__ import annotations

import builtins
import math
import re
from contextlib import ExitStack, contextmanager, nullcontext
from functools import partial
from types import FunctionType, SimpleNamespace
from typing import Any, Callable, ContextManager, Iterator

import torch
from torch.overrides import TorchFunctionMode

from hal._torch import tracing
from hal._torch.patches import patched
from hal._torch.tracing import (
    builtins_patcher,
    builtins_patcher_module,
    cpu_kernel_choosers,
    generator_patcher,
    library_switcher,
    method_patcher,
    tracing_queries,
)
from hal.frontend.isolation import by_thread, for_this_thread, running_as

_CHOOSES_KERNEL = re.compile("attention|lstm|gru|rnn|batch_norm|instance_norm|grid_sampl|affine_grid|ctc_loss")
"""The names of the functions that may become a fused kernel, or a call of cuDNN or oneDNN."""


@contextmanager
def confined_tracer() -> Iterator[None]:
    """While this thread traces, other threads run modules, `max`, `min` and `torch.compile`'s results as usual."""
    with ExitStack() as stack:
        for query in tracing_queries():
            stack.enter_context(_false_in_other_threads(query))
        for (owner, name), confine in (
            (method_patcher(), _confined_method_patcher),
            (builtins_patcher(), _confined_builtins_patcher),
            (generator_patcher(), _confined_generator_patcher),
        ):
            if hasattr(owner, name):  # Not every release of torch makes each of these patches.
                stack.enter_context(for_this_thread(owner, name, confine(getattr(owner, name))))
        yield


def _query(*, original: Callable[[], bool], current_thread: Callable[[], object], thread: object) -> bool:
    return current_thread() == thread and original()


@contextmanager
def _false_in_other_threads(query: Any) -> Iterator[None]:
    """Replace the function's code, not the function: modules import it by name, and Dynamo knows it by identity."""
    code, defaults = query.__code__, query.__kwdefaults__
    original = FunctionType(code, query.__globals__)
    original.__kwdefaults__ = defaults
    query.__kwdefaults__ = {"original": original, "current_thread": running_as, "thread": running_as()}
    query.__code__ = _query.__code__
    try:
        yield
    finally:
        query.__code__ = code
        query.__kwdefaults__ = defaults


def _confined_method_patcher(patch_method: Callable[..., None]) -> Callable[..., None]:
    """torch.fx replaces `Module.__call__` and `__getattr__`, and would record other threads' modules too."""

    def patch(patcher: Any, cls: type, name: str, method: Callable[..., Any], deduplicate: bool = True) -> None:
        patch_method(patcher, cls, name, by_thread(method, getattr(cls, name)), deduplicate)

    return patch


def _confined_builtins_patcher(override: Callable[[], ContextManager[None]]) -> Callable[[], ContextManager[None]]:
    """Export replaces `max`, `min` and `math.pow`. It does so in copies of their modules, which shows with what."""

    @contextmanager
    def patch() -> Iterator[None]:
        copies = {module: SimpleNamespace(**vars(module)) for module in (builtins, math)}
        with ExitStack() as stack:
            for module, copy in copies.items():
                stack.enter_context(patched(builtins_patcher_module(), module.__name__, copy))
            with override():
                replacements = [
                    (module, name, value)
                    for module, copy in copies.items()
                    for name, value in vars(copy).items()
                    if callable(value) and value is not getattr(module, name)
                ]
        with ExitStack() as stack:
            for replacement in replacements:
                stack.enter_context(for_this_thread(*replacement))
            yield

    return patch


def _confined_generator_patcher(mock: Callable[..., Any]) -> Callable[..., Any]:
    """AOT autograd switches off `torch.cuda.set_rng_state`."""

    def patch(target: str, *args: Any, **kwargs: Any) -> Any:
        if target == "torch.cuda.set_rng_state":
            return for_this_thread(torch.cuda, "set_rng_state", *args)
        return mock(target, *args, **kwargs)

    return patch


@contextmanager
def confined_library_switches() -> Iterator[None]:
    """For an export on the CPU, which would switch off oneDNN, NNPACK and cuDNN for every thread until it ends.

    Only two functions read those switches for CPU tensors, so the switches are off just while one of them runs.
    """
    without_libraries = getattr(*library_switcher())

    def choose_plain_kernel(choose: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        with without_libraries():
            return choose(*args, **kwargs)

    with ExitStack() as stack:
        stack.enter_context(for_this_thread(*library_switcher(), nullcontext))
        for owner, name in cpu_kernel_choosers():
            stack.enter_context(for_this_thread(owner, name, partial(choose_plain_kernel, getattr(owner, name))))
        yield


class PlainKernels(TorchFunctionMode):
    """Has layers decompose into ATen, and not into fused attention or calls of cuDNN and oneDNN.

    All threads share PyTorch's switches for those, so they are off only during a call of such a layer.
    """

    def __torch_function__(self, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if not _CHOOSES_KERNEL.search(getattr(function, "__name__", "")):
            return function(*args, **(kwargs or {}))
        from torch.nn.attention import SDPBackend, sdpa_kernel

        with sdpa_kernel(SDPBackend.MATH), tracing.without_libraries():
            return function(*args, **(kwargs or {}))
