"""Noticing writes to tensors. `WeightWatch` also sees those through `.data` or NumPy, and seldom reads a weight.

A storage can be marked as copy-on-write with no second owner. Whatever then asks PyTorch for write access clears the
mark, and copies nothing. So a storage that is still marked is unchanged, and a checksum decides about the others.

Some memory can be written without asking: memory that PyTorch did not allocate, such as an array's or another
process's, and memory with a NumPy view. It stays unmarked, and so each call takes its checksum.

The smallest storages are simply compared with a copy. That is as quick, and they are the ones that native code
enlarges, as quantization observers do, which PyTorch cannot do to a marked storage.
"""

from __future__ import annotations

import ctypes
import gc
import logging
import os
import queue
import re
import threading
import weakref
from contextvars import ContextVar
from pathlib import Path
from typing import Any, Sequence

import numpy
import torch
from torch import Tensor, nn

from hal._torch.eager import (
    HAS_COPY_ON_WRITE,
    has_native_owner,
    is_copy_on_write,
    is_sole_owner,
    mark_copy_on_write,
    storage_identity,
    version_and_shape_of,
    version_of,
    without_any_modes,
)
from hal.frontend.shadow import slots
from hal.frontend.tensors import checksum, is_dense, storage_of, tensors_in, type_of, view_of

log = logging.getLogger("hal")

_SMALL_BYTES = 64
_MAPS = Path("/proc/self/maps")
_PRIVATE_FILE = re.compile(rb"^(\w+)-(\w+) ...p \S+ \S+ [1-9]", re.M)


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


class WeightWatch(WriteMarks):
    """`WriteMarks` that also see writes which bump no version. The `marks` include each storage's checksum."""

    def __init__(self, tensors: Sequence[Tensor]) -> None:
        super().__init__(tensors)
        self._comparable = [tensor for tensor in self._stored if _is_comparable(tensor)]
        self._aliases = [tensor.detach() for tensor in self._comparable]
        others = [tensor for tensor in self.tensors if not _is_comparable(tensor)]
        self._sparse_or_wrapped = WriteMarks(others) if others else None

        self._small = [tensor for tensor in self._stored if _is_small(tensor)]
        self._addresses = list(map(Tensor.data_ptr, self._small))
        storages = [tensor.untyped_storage() for tensor in self._small]
        self._buffers = [(ctypes.c_char * each.nbytes()).from_address(each.data_ptr()) for each in storages]
        self._bytes = b"".join(self._buffers)

        self._large = [tensor for tensor in self._stored if not _is_small(tensor)]
        # A write that was under way as its storage was marked shows only in the version.
        self._versioned = [tensor for tensor in self._large if not tensor.is_inference()]
        self._versions = list(map(version_of, self._versioned))
        with _ledger.lock:
            self._contents, self._markings = _ledger.contents(self._large), _ledger.markings
        self.marks += [self._bytes, *self._contents]

    def hold(self, values: bool = True) -> bool:
        """Whether no tensor has changed. It is on every call's path."""
        return (
            all(map(Tensor.is_set_to, self._comparable, self._aliases))
            and (self._sparse_or_wrapped is None or self._sparse_or_wrapped.hold())
            # The addresses come first: if one has changed, its buffer's memory is gone.
            and (not self._small or [*map(Tensor.data_ptr, self._small)] == self._addresses)
            and (not self._small or b"".join(self._buffers) == self._bytes)
            and [*map(version_of, self._versioned)] == self._versions
            and (
                not values
                # In this order, since the ledger counts a marking before it marks.
                or (all(map(is_copy_on_write, self._large)) and self._markings == _ledger.markings)
                or self._same_contents()
            )
        )

    def accept_own_reads(self) -> None:
        """Mark the storages again now, and not in the next call. NumPy views that a backend made count as read-only."""
        self._same_contents(new_views_only_read=True)

    def _same_contents(self, new_views_only_read: bool = False) -> bool:
        with _ledger.lock:
            same = _ledger.contents(self._large, new_views_only_read) == self._contents
            if same:
                self._markings = _ledger.markings
        return same


def _is_small(tensor: Tensor) -> bool:
    return tensor.device.type == "cpu" and tensor.untyped_storage().nbytes() <= _SMALL_BYTES


def _is_comparable(tensor: Tensor) -> bool:
    """Whether `is_set_to` can tell that the tensor still reads the same memory in the same way."""
    return is_dense(tensor) and bool(storage_of(tensor)) and not (tensor.is_conj() or tensor.is_neg())


def copy_mapped_weights(model: nn.Module) -> None:
    """Move the model's memory-mapped weights into ordinary memory, unless another tensor shares their storage.

    Only there can `WeightWatch` see writes without reading the weights in each call. A runtime would also copy
    unaligned weights in every call that passes them.
    """
    if not HAS_COPY_ON_WRITE:  # Such a torch can neither watch weights nor trace a step.
        return
    tensors = [slot.tensor for slot in slots(model).values() if slot.tensor.is_cpu and is_dense(slot.tensor)]
    foreign = [tensor for tensor in tensors if not tensor.untyped_storage().resizable()]
    found = _PRIVATE_FILE.findall(_MAPS.read_bytes()) if foreign and _MAPS.exists() else []
    files = [range(int(start, 16), int(end, 16)) for start, end in found]
    for tensor in foreign:
        address = storage_of(tensor)
        if any(address in file for file in files) and is_sole_owner(tensor):
            with torch.inference_mode(tensor.is_inference()):
                tensor.data = tensor.detach().clone()


class _Ledger:
    """What is known of each storage. All watches share it, since several compiled models may have the same weights."""

    def __init__(self) -> None:
        self.lock = threading.RLock()
        self.markings = 0
        """A count of all markings. If it has moved, a storage may have been written and then marked again."""
        self._marked: weakref.WeakKeyDictionary[Any, tuple[int, int]] = weakref.WeakKeyDictionary()
        """Each storage's address and checksum at the time when it was marked."""
        self._views: weakref.WeakKeyDictionary[Any, list[weakref.ref[Tensor]]] = weakref.WeakKeyDictionary()
        """The NumPy views that keep a storage unmarked."""
        self._foreign: weakref.WeakKeyDictionary[Any, int] = weakref.WeakKeyDictionary()
        """For memory that PyTorch did not allocate, the address at which marking failed."""

    def contents(self, tensors: Sequence[Tensor], new_views_only_read: bool = False) -> list[tuple[int, int]]:
        """The address and the checksum of each tensor's storage. Storages that can be marked are marked."""
        by_storage = {storage_identity(tensor): tensor for tensor in tensors}
        known = {key: is_copy_on_write(t) and self._marked.get(t.untyped_storage()) for key, t in by_storage.items()}
        touched = {key: tensor for key, tensor in by_storage.items() if not known[key]}
        if touched:
            with without_any_modes():
                if HAS_COPY_ON_WRITE and not new_views_only_read:
                    self._look_for_views([*touched.values()])
                known.update({key: self._read(tensor) for key, tensor in touched.items()})
        return [known[storage_identity(tensor)] for tensor in tensors]  # type: ignore[misc]

    def _read(self, tensor: Tensor) -> tuple[int, int]:
        storage = tensor.untyped_storage()
        memory = torch.empty(0, dtype=torch.uint8, device=tensor.device).set_(storage)
        if is_marked := self._can_mark(tensor):
            self.markings += 1
            self._marked.pop(storage, None)
            try:
                mark_copy_on_write(memory)
            except RuntimeError:
                message = "%d bytes of weights are not PyTorch's own memory, so each call takes their checksum"
                log.info(message, len(memory))
                self._foreign[storage], is_marked = storage_of(memory), False
        contents = storage_of(memory), checksum(memory)  # After marking, so that no write falls between the two.
        if is_marked:
            self._marked[storage] = contents
        return contents

    def _can_mark(self, tensor: Tensor) -> bool:
        storage = tensor.untyped_storage()
        if not HAS_COPY_ON_WRITE or self._foreign.get(storage) == storage_of(tensor):
            return False
        return all(view() is None for view in self._views.get(storage, ()))

    def _look_for_views(self, tensors: Sequence[Tensor]) -> None:
        """Find NumPy views. `numpy()` makes a storage unresizable, and only its array refers to an alias tensor."""
        exported = {
            storage_identity(tensor): tensor.untyped_storage()
            for tensor in tensors
            if not tensor.untyped_storage().resizable() and self._can_mark(tensor)
        }
        if not exported:
            return
        objects = gc.get_objects()
        aliases = [each for each in objects if type(each) is Tensor and storage_of(each)]
        aliases = [each for each in aliases if storage_identity(each) in exported]
        held = set(map(id, gc.get_referents(*objects))) if aliases else set()  # The collector cannot see into arrays.
        for alias in aliases:
            if id(alias) not in held and not has_native_owner(alias):
                log.info("a weight has a NumPy view, so each call takes its checksum")
                self._views.setdefault(exported[storage_identity(alias)], []).append(weakref.ref(alias))


_ledger = _Ledger()

if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=lambda: setattr(_ledger, "lock", threading.RLock()))
