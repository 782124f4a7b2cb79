"""Weights that lie in a mapped file, as `from_pretrained` leaves them."""

from __future__ import annotations

import re
from pathlib import Path

import torch
from torch import nn

from hal.torch_internals import is_sole_owner

_ALIGNMENT = 64
_MAPS = Path("/proc/self/maps")
_PRIVATE_FILE = re.compile(rb"^(\w+)-(\w+) ...p \S+ \S+ [1-9]", re.M)


def align_mapped_parameters(model: nn.Module) -> None:
    """Move those that are unaligned into ordinary memory, where nothing else can see theirs.

    A runtime would copy each of them in every step, and the first update makes a private copy of them anyway.
    """
    unaligned = [
        each
        for each in model.parameters()
        if each.is_cpu and each.layout == torch.strided and each.data_ptr() % _ALIGNMENT
    ]
    found = _PRIVATE_FILE.findall(_MAPS.read_bytes()) if unaligned and _MAPS.exists() else []
    files = [range(int(start, 16), int(end, 16)) for start, end in found]
    with torch.inference_mode(False):
        for parameter in unaligned:
            if any(parameter.data_ptr() in file for file in files) and is_sole_owner(parameter):
                parameter.data = parameter.detach().clone()
