"""Confining a trace to its thread. torch's tracers patch Python and set flags for the whole process."""

from __future__ import annotations

import builtins
import math
import re
from contextlib import contextmanager, nullcontext
from functools import partial
from types import SimpleNamespace
from typing import Any, Callable, ContextManager, Iterator

from torch.overrides import TorchFunctionMode

from hal._torch.patches import by_thread, patch, with_globals
from hal._torch.tracing import without_libraries

_CHOOSES_KERNEL = re.compile("attention|lstm|gru|rnn|batch_norm|instance_norm|grid_sampl|affine_grid|ctc_loss")
"""The names of the functions that may become a fused kernel, or a call of cuDNN or oneDNN."""


@contextmanager
def confined_tracer() -> Iterator[None]:
    """While this thread traces, other threads run modules, `max`, `min` and `torch.compile`'s results as usual."""
    flags = patch("tracing flags", lambda target: target.original, in_other_threads=lambda: False)
    methods = patch("fx patcher", lambda target: partial(_patch_method, target.original))
    functions = patch("builtins patcher", lambda target: partial(_override_builtins, target.original))
    with flags, methods, functions, patch("rng patcher", lambda target: partial(_mock, target.original)):
        yield


def _patch_method(patch_method: Any, patcher: Any, cls: type, name: str, method: Any, deduplicate: bool = True) -> None:
    """torch.fx replaces `Module.__call__` and `__getattr__`, and would record other threads' modules too."""
    patch_method(patcher, cls, name, by_thread(method, getattr(cls, name)), deduplicate)


def _override_builtins(override: Any) -> ContextManager[None]:
    """Export replaces `max`, `min` and `math.pow`. Running its code on copies of their modules shows with what."""
    copies = {module.__name__: SimpleNamespace(**vars(module)) for module in (builtins, math)}
    with contextmanager(with_globals(override.__wrapped__, **copies))():
        replaced = {name: dict(vars(copy)) for name, copy in copies.items()}
    return patch("builtins", lambda target: replaced[target.owner.__name__][target.name])


def _mock(mock_patch: Callable[..., Any], name: str, *args: Any, **kwargs: Any) -> Any:
    """AOT autograd switches off `torch.cuda.set_rng_state` with `unittest.mock.patch`."""
    if name == "torch.cuda.set_rng_state":
        return patch("cuda seeding", lambda target: args[0] if target.name == "set_rng_state" else target.original)
    return mock_patch(name, *args, **kwargs)


@contextmanager
def confined_library_switches() -> Iterator[None]:
    """For an export on the CPU, which would switch off oneDNN, NNPACK and cuDNN for every thread until it ends.

    Only two functions read those switches for CPU tensors, so the switches are off just while one of them runs.
    """
    switch_off = without_libraries()  # torch's own, from before the patch. As a decorator, it can be used again.
    with patch("library switch", lambda _: nullcontext), patch("kernel choosers", lambda t: switch_off(t.original)):
        yield


class PlainKernels(TorchFunctionMode):
    """Has layers decompose into ATen, and not into fused attention or calls of cuDNN and oneDNN.

    All threads share PyTorch's switches for those libraries, so the switches are off only during such a layer's call.
    """

    def __torch_function__(self, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if not _CHOOSES_KERNEL.search(getattr(function, "__name__", "")):
            return function(*args, **(kwargs or {}))
        from torch.nn.attention import SDPBackend, sdpa_kernel

        with sdpa_kernel(SDPBackend.MATH), without_libraries():
            return function(*args, **(kwargs or {}))
