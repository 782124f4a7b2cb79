"""The settings of torch around a call that change what a model computes."""

from __future__ import annotations

from contextlib import ExitStack, contextmanager
from typing import Iterator, NamedTuple

import torch

from hal._torch.eager import any_autocast


class Context(NamedTuple):
    """The settings that one call runs under. They are part of its signature."""

    default_dtype: torch.dtype = torch.float32
    autocast: tuple[tuple[str, torch.dtype], ...] = ()
    """The device types that have autocast on, each with its dtype."""
    ordinary_encoders: tuple[str, ...] = ()
    """The `nn.TransformerEncoder`s that eager keeps off their fast path, by name. See `encoders.py`."""

    @contextmanager
    def applied(self, with_dtype: bool) -> Iterator[None]:
        """Apply the settings. All threads share the default dtype, so it is only set `with_dtype`, while compiling."""
        with ExitStack() as stack:
            if with_dtype and torch.get_default_dtype() != self.default_dtype:
                stack.callback(torch.set_default_dtype, torch.get_default_dtype())
                torch.set_default_dtype(self.default_dtype)
            for device, dtype in self.autocast:
                stack.enter_context(torch.autocast(device, dtype, cache_enabled=False))
            yield

    def describe(self) -> dict[str, str]:
        """The settings that differ from torch's defaults, as text for reports."""
        unusual = {} if self.default_dtype == torch.float32 else {"the default dtype": str(self.default_dtype)}
        unusual.update({f"autocast on {device}": str(dtype) for device, dtype in self.autocast})
        return {**unusual, "autograd": "on"} if self.ordinary_encoders else unusual


def current_context() -> Context:
    """The calling thread's settings."""
    if not any_autocast():
        return Context(torch.get_default_dtype())
    if hasattr(torch, "get_autocast_dtype"):
        on = {d: torch.get_autocast_dtype(d) for d in ("cpu", "cuda", "xpu", "mps") if torch.is_autocast_enabled(d)}
    else:  # Before torch 2.4.
        on = {"cpu": torch.get_autocast_cpu_dtype()} if torch.is_autocast_cpu_enabled() else {}
        on.update({"cuda": torch.get_autocast_gpu_dtype()} if torch.is_autocast_enabled() else {})
    return Context(torch.get_default_dtype(), tuple(on.items()))


@contextmanager
def without_autocast() -> Iterator[None]:
    """A compiled program has its casts written in, so the caller's autocast must not reach its operators."""
    with ExitStack() as stack:
        for device, _ in current_context().autocast:
            stack.enter_context(torch.autocast(device, enabled=False))
        yield
