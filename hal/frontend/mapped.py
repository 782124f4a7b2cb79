"""Weights that lie in a mapped file, as `from_pretrained` leaves them."""

from __future__ import annotations

import re
from pathlib import Path

import torch
from torch import nn

from hal._torch.eager import HAS_COPY_ON_WRITE, is_sole_owner
from hal.frontend.shadow import slots
from hal.frontend.tensors import is_dense, storage_of

_MAPS = Path("/proc/self/maps")
_PRIVATE_FILE = re.compile(rb"^(\w+)-(\w+) ...p \S+ \S+ [1-9]", re.M)


def copy_mapped_weights(model: nn.Module) -> None:
    """Move the model's memory-mapped weights into ordinary memory, unless another tensor shares their storage.

    Only there can `WeightWatch` see writes without reading the weights in each call. A runtime would also copy
    unaligned weights in every training step.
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
