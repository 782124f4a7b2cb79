"""A model's tensors, stored once each; and the model itself as a pickle that refers to them."""

from __future__ import annotations

import ctypes
import hashlib
import io
import json
import math
import os
import pickle
from pathlib import Path
from typing import Any, Mapping

import cloudpickle
import torch
from torch import Tensor, nn

from hal._torch.eager import buffers_of, unsaved_buffers_of
from hal.errors import ArtifactError
from hal.frontend.shadow import slots
from hal.frontend.tensors import leaves_of, plain, storage_of, view_of
from hal.store.manifest import TensorRecord

_MAX_HEADER_BYTES = 100_000_000
_DTYPES = {
    "BOOL": "bool",
    "BF16": "bfloat16",
    "F8_E4M3": "float8_e4m3fn",
    "F8_E4M3FNUZ": "float8_e4m3fnuz",
    "F8_E5M2": "float8_e5m2",
    "F8_E5M2FNUZ": "float8_e5m2fnuz",
    "F8_E8M0": "float8_e8m0fnu",
    **{f"F{bits}": f"float{bits}" for bits in (16, 32, 64)},
    **{f"I{bits}": f"int{bits}" for bits in (8, 16, 32, 64)},
    **{f"U{bits}": f"uint{bits}" for bits in (8, 16, 32, 64)},
}


class TensorTable:
    """Collects tensors as safetensors takes them: dense, real, on the CPU and sharing no memory."""

    def __init__(self) -> None:
        self.tensors: dict[str, Tensor] = {}
        self._keys: dict[Any, tuple[str, Tensor]] = {}
        self._storages: set[int] = set()

    def add(self, name: str, tensor: Tensor, kind: Any = "attribute") -> TensorRecord:
        """Store a tensor under `name`, unless the table has it already."""
        if view_of(tensor) not in self._keys:
            if tensor.layout != torch.strided or tensor.is_quantized or tensor.is_meta:
                raise ArtifactError(f"{name} is sparse, quantized or meta, and cannot be saved", help="make it dense")
            data = plain(tensor.detach().cpu())
            is_slice = data.untyped_storage().nbytes() > data.numel() * data.element_size()
            if is_slice or storage_of(data) in self._storages:
                data = data.clone()
            self._storages.add(storage_of(data))
            self.tensors[name] = torch.view_as_real(data) if data.is_complex() else data
            self._keys[view_of(tensor)] = (name, tensor)
        return TensorRecord(key=self._keys[view_of(tensor)][0], kind=kind, complex=tensor.is_complex())

    def add_model(self, model: nn.Module) -> dict[str, TensorRecord]:
        """Store the model's tensors, with a record for each of their names. Wrapper subclasses are taken apart."""
        records = {}
        for name, (module, holder, key) in slots(model, repeats=True).items():
            if isinstance(holder[key], nn.Parameter):
                kind = "parameter" if holder[key].requires_grad else "frozen"
            else:
                kind = "buffer" if key in buffers_of(module).keys() - unsaved_buffers_of(module) else "attribute"
            for path, leaf in leaves_of(name, holder[key]).items():
                records[path] = self.add(path, leaf, "frozen" if kind == "parameter" and path != name else kind)
        return records


def restore_tensor(record: TensorRecord, tensors: Mapping[str, Tensor]) -> Tensor:
    """The inverse of `TensorTable.add`."""
    tensor = torch.view_as_complex(tensors[record.key]) if record.complex else tensors[record.key]
    return nn.Parameter(tensor, record.kind == "parameter") if record.kind in ("parameter", "frozen") else tensor


def restore_tensors(records: Mapping[str, TensorRecord], tensors: Mapping[str, Tensor]) -> dict[str, Tensor]:
    """The model's tensors by name. Tied tensors are one object."""
    by_key = {record.key: restore_tensor(record, tensors) for record in reversed(list(records.values()))}
    return {name: by_key[record.key] for name, record in records.items()}


def pickle_model(model: nn.Module, optimizer: Any) -> bytes:
    """The model and its optimizer, with a name in place of each of the model's tensors."""
    tensors = {path: leaf for name, slot in slots(model).items() for path, leaf in leaves_of(name, slot.tensor).items()}
    names = {id(tensor): (name, str(tensor.device), vars(tensor)) for name, tensor in tensors.items()}

    class Pickler(cloudpickle.Pickler):  # type: ignore[misc]
        def persistent_id(self, value: Any) -> Any:
            if isinstance(value, nn.Module) and getattr(vars(value).get("_program"), "model", None) is model:
                raise pickle.PicklingError("the model refers to its own compiled form")
            return names.get(id(value))

    stream = io.BytesIO()
    Pickler(stream).dump((model, optimizer))
    return stream.getvalue()


def unpickle_model(data: bytes, tensors: Mapping[str, Tensor]) -> tuple[nn.Module, Any]:
    """The inverse of `pickle_model`. It can run any code."""

    class Unpickler(pickle.Unpickler):
        def persistent_load(self, reference: Any) -> Tensor:
            name, device, attributes = reference
            tensors[name].data = tensors[name].data.to(device)
            vars(tensors[name]).update(attributes)
            return tensors[name]

    model, optimizer = Unpickler(io.BytesIO(data)).load()
    return model, optimizer


def read_weights(file: Path) -> tuple[dict[str, Tensor], str]:
    """A safetensors file's tensors, and the SHA-256 of the very bytes read. Raises `ValueError` if it is malformed.

    The library's `load_file` maps the file, so that overwriting it would change or crash a loaded model. Its `load`
    holds two copies, and does not align them as a runtime needs to use them in place.
    """
    digest, tensors = hashlib.sha256(), {}
    with file.open("rb") as stream:
        remaining = os.fstat(stream.fileno()).st_size

        def read(count: int) -> Tensor:
            nonlocal remaining
            if not 0 <= count <= remaining:
                raise ValueError("it is shorter than its header says")
            data = torch.empty(count, dtype=torch.uint8, device="cpu")
            # Not through NumPy: after that, hal could see a change to the weight only by reading it in each call.
            buffer = (ctypes.c_char * count).from_address(data.data_ptr())
            if stream.readinto(buffer) != count:
                raise ValueError("it was truncated while it was read")
            digest.update(buffer)
            remaining -= count
            return data

        length = int.from_bytes(read(8).numpy().tobytes(), "little")
        header: dict[str, Any] = json.loads(read(min(length, _MAX_HEADER_BYTES)).numpy().tobytes())
        header.pop("__metadata__", None)
        for name, entry in sorted(header.items(), key=lambda item: item[1]["data_offsets"]):
            dtype, shape = getattr(torch, _DTYPES[entry["dtype"]]), entry["shape"]
            tensor = torch.empty(0, dtype=dtype, device="cpu")
            data = read(math.prod(shape) * tensor.element_size())
            tensors[name] = tensor.set_(data.untyped_storage()).resize_(shape)
    if remaining:
        raise ValueError("it is longer than its header says")
    return tensors, digest.hexdigest()
