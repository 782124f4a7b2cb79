"""PyTorch's own threads, for a call that `Config.threads` limits."""

from __future__ import annotations

from typing import Any, Callable, TypeVar

import torch

T = TypeVar("T")


def on_threads(count: int | None, function: Callable[..., T], *arguments: Any) -> T:
    """Call it with so many; or with PyTorch's present number, if that is None."""
    before = torch.get_num_threads()
    if count in (None, before):
        return function(*arguments)
    torch.set_num_threads(count or before)
    try:
        return function(*arguments)
    finally:
        torch.set_num_threads(before)
