"""Buffers of integers that change in training. PopTorch compiles such a buffer in, so its value is held as floats."""

from __future__ import annotations

import functools
from typing import Any, Callable, NamedTuple

import torch
from torch import Tensor, nn

from hal_ipu.rehearsing.tracking import wrap_forward

_LOW_BITS = 0xFFFF


class HeldAsFloats(NamedTuple):
    """The buffer `name`, whose value lies in `floats`."""

    name: str
    floats: Tensor


def to_floats(tensor: Tensor) -> Tensor:
    """The high and the low half of each 32-bit value, both of which float32 holds exactly."""
    integers = tensor.to(torch.int32)
    low = integers & _LOW_BITS
    return torch.stack([integers - low, low]).float()


def from_floats(floats: Tensor, dtype: torch.dtype) -> Tensor:
    """The inverse of `to_floats`."""
    halves = floats.to(torch.int32)
    return (halves[0] + halves[1]).to(dtype)


def hold_as_floats(model: nn.Module, users: dict[str, str]) -> list[HeldAsFloats]:
    """Each buffer is an integer only while the module that `users` names for it runs."""
    held = []
    for name, user in users.items():
        path, _, key = name.rpartition(".")
        owner = model.get_submodule(path)
        buffer: Any = owner._buffers.pop(key)
        vars(owner)[key] = buffer
        owner.register_buffer(f"{key}_as_floats", floats := to_floats(buffer))
        wrap_forward(model.get_submodule(user), functools.partial(_as_integers, owner, key, buffer.dtype))
        held.append(HeldAsFloats(name, floats))
    return held


def _as_integers(owner: nn.Module, key: str, dtype: torch.dtype, forward: Callable[[], Any]) -> Any:
    floats = owner.get_buffer(f"{key}_as_floats")
    vars(owner)[key] = from_floats(floats, dtype)
    result = forward()
    floats.copy_(to_floats(vars(owner)[key]))
    return result
