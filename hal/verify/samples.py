"""Further inputs that really differ from the examples, to expose a program that is right only for those."""

from __future__ import annotations

from typing import Collection, NamedTuple, Sequence

import torch
from torch import Tensor, nn

from hal.frontend.examples import index_bound, with_ends
from hal.frontend.library import model_library
from hal.verify.tolerance import numbers, scale_of

_HOLES = 0.4
_MASKED = -1e4
_IGNORED_LABEL = -100
_MAX_PERMUTATION = 2**22


class Draw(NamedTuple):
    """A kind of further input. Its floats are `scale` times as large as the examples', and have any given `sign`."""

    name: str
    scale: float
    sign: int = 0


DRAWS = (Draw("new values", 1), Draw("larger values", 32), Draw("smaller values", 1 / 32))


class Sampler:
    """Draws inputs like the examples. The draws are seeded, so a model that verifies once verifies every time."""

    def __init__(
        self, examples: Sequence[Tensor], names: Sequence[str], model: nn.Module, masks: Collection[str] = ()
    ) -> None:
        """`masks` names inputs that are known to be masks, whatever they look like."""
        self.examples = examples
        self.names = names
        self._model = model
        self.masks = {name for name, tensor in zip(names, examples) if name in masks or _is_mask(name, tensor)}

    def draw(self, kind: Draw, seed: int) -> list[Tensor]:
        """Inputs with new floats, new ids, and more or fewer masked positions."""
        generator = torch.Generator().manual_seed(hash((kind.scale, kind.sign, seed)) % 2**32)
        return [
            self._new(name, tensor, kind, generator).to(tensor) if tensor.numel() else tensor
            for name, tensor in zip(self.names, self.examples)
        ]

    def nearby(self, seed: int) -> list[Tensor]:
        """For models that refuse what `draw` gives: floats keep their signs and ranges, and integers are shuffled."""
        generator = torch.Generator().manual_seed(seed + 1)
        return [
            tensor if name in self.masks else _nearby(tensor.cpu(), generator).to(tensor)
            for name, tensor in zip(self.names, self.examples)
        ]

    def _new(self, name: str, tensor: Tensor, kind: Draw, generator: torch.Generator) -> Tensor:
        is_on_cpu, tensor = tensor.is_cpu, tensor.cpu()
        if name in self.masks:
            return _with_holes(tensor, generator)
        if not is_on_cpu:  # An index out of range would trip a device-side assertion, which stops the GPU.
            return _nearby(tensor, generator)
        name = name.lower()
        if tensor.is_floating_point() or tensor.is_complex():
            noise = torch.randn(tensor.shape, generator=generator, dtype=torch.cdouble if tensor.is_complex() else None)
            size = max(scale_of(numbers(tensor)) or 1, kind.scale > 1) * kind.scale
            return (noise.abs() * kind.sign if kind.sign else noise) * size
        if "position" in name:  # Libraries do not check that positions fit the cache and the mask.
            return _nearby(tensor, generator)
        drawn, end = self._integers(name, tensor, kind, generator), model_library().end_token(name, self._model)
        return drawn if end is None else with_ends(drawn, tensor == end, end)

    def _integers(self, name: str, tensor: Tensor, kind: Draw, generator: torch.Generator) -> Tensor:
        values, limits = tensor.long(), torch.iinfo(tensor.dtype)
        high = max(int(values.max()) + 1, index_bound(name, self._model) if kind.scale >= 1 else 2)
        if kind.scale > 1 and ("label" in name or "target" in name) and tensor.dtype == torch.int64:
            return values.index_fill(-1, torch.tensor(0), _IGNORED_LABEL)
        high = min(high * int(max(kind.scale, 1)), limits.max)
        low = min(int(values.min()), max(-high, limits.min) if kind.scale > 1 else 0)
        if 1 < values.numel() == len(values.unique()) <= high - low:  # Distinct values stay so, to avoid new ties.
            drawn = torch.randperm(min(high - low, max(_MAX_PERMUTATION, values.numel())), generator=generator)
            return drawn[: values.numel()].view(tensor.shape) + low
        return torch.randint(low, high, tensor.shape, generator=generator)


def _is_mask(name: str, tensor: Tensor) -> bool:
    """True for booleans; for two values under a mask's name; and for zeros mixed with 1 or a huge negative number."""
    if tensor.is_complex() or not (tensor.is_floating_point() or tensor.dtype == torch.bool or "mask" in name.lower()):
        return False
    others = tensor[tensor != 0].double()
    if not bool((others == others[:1]).all()):
        return False
    filled = 0 < others.numel() < tensor.numel() and bool(others[0] == 1 or others[0] <= _MASKED)
    return filled or tensor.dtype == torch.bool or "mask" in name.lower()


def _with_holes(mask: Tensor, generator: torch.Generator) -> Tensor:
    """Flip some of a mask's values. The first of each run of equal values stays, so no row is fully masked."""
    width = next((size for size in reversed(mask.shape) if size > 1), 1)
    rows = mask.reshape(-1, width)
    chance = torch.rand(rows.shape, generator=generator)
    chance[:, 0] = 1
    chance[:, 1:][rows[:, 1:] != rows[:, :-1]] = 1
    flipped = (chance < _HOLES) | ((chance == chance.min()) & (chance < 1))
    if not flipped.any():
        return rows.roll(1, 1).reshape(mask.shape) if width > 1 or mask.dtype != torch.bool else ~mask
    other = rows[rows != 0][0] if rows.any() else rows.new_full((), _MASKED if mask.is_floating_point() else 1)
    return torch.where(flipped, torch.where(rows == 0, other, rows.new_zeros(())), rows).reshape(mask.shape)


def _nearby(tensor: Tensor, generator: torch.Generator) -> Tensor:
    if not (tensor.is_floating_point() or tensor.is_complex()):
        return tensor.flatten()[torch.randperm(tensor.numel(), generator=generator)].reshape(tensor.shape)
    noise = torch.rand(tensor.shape, generator=generator)
    return tensor * (1 - noise / 2) if tensor.count_nonzero() else noise
