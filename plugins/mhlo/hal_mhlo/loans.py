"""Keeping a weight's memory alive while a program reads it in place.

Holding the tensor is not enough: `share_memory_`, pickling for another process and a storage's `resize_` free the
memory under a storage that lives on. A step that runs in another thread would then read freed memory.
"""

from __future__ import annotations

import functools
import weakref
from contextlib import suppress
from typing import Any

import torch
from torch import Tensor, UntypedStorage

_FREEING_METHODS = ("_share_fd_cpu_", "_share_filename_cpu_", "resize_")


class Loan:
    """While a loan lives, the storage's methods do not free the memory that the tensor had when the loan was made."""

    def __init__(self, tensor: Tensor) -> None:
        self._storage = storage = tensor.untyped_storage()
        self.replaced_memory: list[Tensor] = []
        attributes = vars(storage)
        if "_hal_loans" not in attributes:
            attributes["_hal_loans"] = weakref.WeakSet()
            for name in _FREEING_METHODS:
                attributes[name] = functools.partial(_call_and_keep_memory, weakref.ref(storage), name)
        attributes["_hal_loans"].add(self)


def _call_and_keep_memory(reference: weakref.ref[UntypedStorage], name: str, *args: Any, **kwargs: Any) -> Any:
    """Before the method frees the memory, the storage moves to a copy, and a clone becomes the old memory's owner."""
    storage: Any = reference()
    loans = list(storage._hal_loans)
    if loans and (name != "resize_" or storage.resizable()):
        with suppress(RuntimeError):  # Memory that PyTorch did not allocate, such as shared memory, has no such clone.
            clone = torch._lazy_clone(torch.empty(0, dtype=torch.uint8, device=storage.device).set_(storage))
            for loan in loans:
                loan.replaced_memory.append(clone)
            storage.data_ptr()  # Asking for write access makes the copy.
    return getattr(type(storage), name)(storage, *args, **kwargs)
