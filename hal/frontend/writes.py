"""Noticing that tensors were written to, or pointed at other memory."""

from __future__ import annotations

import queue
from contextvars import ContextVar
from typing import Any, Sequence

import numpy
from torch import Tensor

from hal._torch.eager import version_and_shape_of
from hal.frontend.tensors import storage_of, tensors_in, type_of, view_of


class WriteMarks:
    """A snapshot of tensors' versions and addresses. For writes through `.data` or NumPy, see `WeightWatch`."""

    def __init__(self, tensors: Sequence[Tensor]) -> None:
        tensors = self.tensors = [part for tensor in tensors for part in tensors_in("", tensor).values()]
        self.identities = list(map(id, tensors))
        self._counted = [tensor for tensor in tensors if not tensor.is_inference()]
        self._stored = [tensor for tensor in tensors if storage_of(tensor)]
        # Holding the memory keeps a later tensor from getting the same address.
        self._storages = [tensor.untyped_storage() for tensor in self._stored]
        self.marks = self.read()

    def read(self) -> list[Any]:
        """The marks as they are now."""
        return [*map(version_and_shape_of, self._counted), *map(view_of, self._stored)]

    def hold(self, values: bool = True) -> bool:
        """Whether the marks are unchanged. Without `values`, writes that bump no version need not be looked for."""
        return self.read() == self.marks

    def accept_own_reads(self) -> None:
        """Called after a backend has read the tensors."""


class TypeMarks(WriteMarks):
    """Watches only shapes, dtypes and devices, for tensors that every call reads anew."""

    def read(self) -> list[Any]:
        return list(map(type_of, self._counted))


class ContentMarks:
    """A snapshot of an object that has no version, and whose contents are neither items nor attributes."""

    KINDS = (numpy.ndarray, bytearray, queue.SimpleQueue, ContextVar)

    def __init__(self, value: Any) -> None:
        self._value = value
        self.marks = self.read()

    def read(self) -> list[Any]:
        """The current contents, in a form that `==` can compare."""
        value = self._value
        if isinstance(value, numpy.ndarray):
            return [value.shape, value.dtype.str, value.tobytes()]
        if isinstance(value, ContextVar):
            try:
                held = value.get()
            except LookupError:
                held = None
            return [repr(held) if isinstance(held, (int, float, str)) else id(held)]
        return [bytes(value) if isinstance(value, bytearray) else value.qsize()]

    def hold(self) -> bool:
        """Whether the contents are unchanged."""
        return self.read() == self.marks
