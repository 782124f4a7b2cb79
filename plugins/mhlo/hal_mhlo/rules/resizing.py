"""Resizing, which keeps the start of a tensor's storage."""

from __future__ import annotations

import math
from typing import Any, Sequence

import torch
from torch import Tensor

from hal_mhlo.lowering.dispatch import rule
from hal_mhlo.lowering.tracing import Unsupported, aten
from hal_mhlo.rules.captured import node_of


@rule(aten.resize.default)
def resize(x: Tensor, shape: Sequence[int], *, memory_format: torch.memory_format | None) -> Tensor:
    node: Any = node_of(aten.resize.default)
    if node is None or not (node.args[0].meta["val"].is_contiguous() and node.meta["val"].is_contiguous()):
        raise Unsupported("on a tensor that is not contiguous")
    count = math.prod(shape)  # What eager leaves uninitialized is zero here.
    return torch.nn.functional.pad(x.reshape(-1), (0, count - x.numel())).view(tuple(shape))
