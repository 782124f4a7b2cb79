"""Random operators. PyTorch's generator draws their numbers before each call, so `torch.manual_seed` holds."""

from __future__ import annotations

from typing import Any, Sequence

import torch
from torch import Tensor
from torch.utils._pytree import tree_map_only

from hal.graph import draws_like
from hal_mhlo.lowering.dispatch import on_cpu
from hal_mhlo.lowering.primitives import guard
from hal_mhlo.lowering.tracing import Tracer, Unsupported, Value, aten, is_constant


def lower(tracer: Tracer, op: Any, args: Sequence[Any], kwargs: dict[str, Any], expected: Any) -> Any:
    """Lower a call for which `draws_numbers` holds."""
    kwargs = on_cpu(kwargs)
    if op is aten.native_dropout.default:
        x, chance = args[:2]
        kept = lower(tracer, aten.bernoulli.p, (x, 1 - chance), {}, x)
        return x * kept * (1 / (1 - chance) if chance < 1 else 0.0), kept.bool()
    if op is aten.bernoulli.default and isinstance(args[0], Value):
        guard((args[0] >= 0) & (args[0] <= 1), "a probability is outside [0, 1]")
        return lower(tracer, aten.rand_like.default, args, {}, expected) < args[0]
    if not is_constant((args[1:] if draws_like(op) else args, kwargs)) or not isinstance(expected, Tensor):
        raise Unsupported("its distribution is known only at run time")
    if expected.numel() == 0:
        return torch.empty(expected.shape, dtype=expected.dtype)
    # The numbers fill memory in order, so where each one lands depends on the strides.
    blank = tree_map_only(
        Value, lambda value: torch.empty_strided(value.shape, expected.stride(), dtype=value.dtype), args
    )
    dtype = expected.dtype  # The default dtype may be another by the time of a call.
    return tracer.draw(lambda: op(*blank, **kwargs).to(dtype), expected.shape, expected.dtype)
