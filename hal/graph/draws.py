"""Random operators. PyTorch's generator can draw their numbers before a program runs, as eager would have."""

from __future__ import annotations

from typing import Any, Sequence

import torch

from hal._torch.eager import named_arguments

_SHAPED = {"rand_like", "randn_like", "randint_like", "uniform", "normal_functional", "random"}
_SHAPED |= {"exponential", "cauchy", "geometric", "log_normal"}
_SWITCHES = ("dropout_p", "dropout", "train", "training")


def draws_numbers(op: Any, args: Sequence[Any], kwargs: dict[str, Any]) -> bool:
    """Whether this call uses the generator."""
    if torch.Tag.nondeterministic_seeded not in getattr(op, "tags", ()):
        return False
    named = named_arguments(op, args, kwargs)
    return all(named.get(switch, True) not in (False, 0.0) for switch in _SWITCHES)


def draws_like(op: Any) -> bool:
    """Whether a random operator reads only the shape, the strides and the dtype of its first operand."""
    return op.overloadpacket.__name__ in _SHAPED or op is torch.ops.aten.bernoulli.p
