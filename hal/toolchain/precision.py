"""Keeping the libraries under eager PyTorch from spoiling its results."""

from __future__ import annotations

import threading
from contextlib import contextmanager, nullcontext, suppress
from typing import TYPE_CHECKING, Iterator

if TYPE_CHECKING:
    from torch import Tensor

_lock = threading.Lock()
_users, _was_allowed = 0, False


@contextmanager
def without_tf32() -> Iterator[None]:
    """cuDNN rounds a convolution's operands to 10 bits unless it is told not to. All threads share its switch."""
    import torch

    global _users, _was_allowed
    with _lock:
        if not _users:
            _was_allowed = False
            with suppress(RuntimeError):  # The user has chosen a precision for each of its operators.
                _was_allowed = torch.backends.cudnn.allow_tf32
            if _was_allowed:
                torch.backends.cudnn.allow_tf32 = False
        _users += 1
    try:
        yield
    finally:
        with _lock:
            _users -= 1
            if _was_allowed and not _users:
                torch.backends.cudnn.allow_tf32 = True


def eager_backward(loss: Tensor) -> None:
    """`loss.backward()`. On torch 2.0 it avoids oneDNN, whose GELU makes garbage of a transposed gradient."""
    import torch

    with torch.backends.mkldnn.flags(enabled=False) if torch.__version__ < "2.1" else nullcontext():
        loss.backward()
