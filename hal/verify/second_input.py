"""A second input like the examples, which exposes a program that is right only for them."""

from __future__ import annotations

from typing import Sequence

import torch
from torch import Tensor


def second_input(examples: Sequence[Tensor], names: Sequence[str]) -> list[Tensor]:
    """Floats perturbed, integers permuted, masks kept."""
    generator = torch.Generator().manual_seed(1)
    return [
        tensor if _is_mask(name, tensor) else _vary(tensor.cpu(), generator).to(tensor.device)
        for name, tensor in zip(names, examples)
    ]


def _is_mask(name: str, tensor: Tensor) -> bool:
    if tensor.dtype == torch.bool or "mask" in name.lower():
        return True
    if not tensor.is_floating_point():
        return False
    # Zeros beside one other value, which is 1 or a huge negative number.
    others = tensor[tensor != 0].double()
    uniform = 0 < others.numel() < tensor.numel() and bool((others == others[0]).all())
    return uniform and bool(others[0] == 1 or others[0] <= -1e4)


def _vary(tensor: Tensor, generator: torch.Generator) -> Tensor:
    if not (tensor.is_floating_point() or tensor.is_complex()):
        return tensor.flatten()[torch.randperm(tensor.numel(), generator=generator)].reshape(tensor.shape)
    # Shrinking keeps signs and ranges, so probabilities and logarithms' arguments stay valid.
    noise = torch.rand(tensor.shape, generator=generator)
    if not tensor.count_nonzero():
        return noise.to(tensor.dtype)
    return (tensor * (1 - noise / 2)).to(tensor.dtype)
