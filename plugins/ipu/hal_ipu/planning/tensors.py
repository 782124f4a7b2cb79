"""Tensors that PopTorch cannot take as they are."""

from __future__ import annotations

from collections import defaultdict
from typing import Iterator

import torch
from torch import nn

from hal import HalError, HalWarning
from hal.plugin import Request
from hal_ipu.errors import IncompatibleIPUConfigError
from hal_ipu.planning.plan import Plan
from hal_ipu.rehearsing.arithmetic import out_of_range
from hal_ipu.rehearsing.rehearsal import Rehearsal, changing_integers, tensors_of


def tensor_problems(request: Request) -> Iterator[HalError]:
    """The problems with the weights, the buffers and the inputs."""
    tensors = tensors_of(request.model)
    inputs = {f"the input {name}": tensor for name, tensor in zip(request.input_names, request.inputs or ())}
    refused: dict[torch.dtype, str] = {}
    for name, tensor in {**tensors, **inputs}.items():
        wrong_float = tensor.dtype in (torch.float64, torch.bfloat16) and request.config.precision is None
        if wrong_float or tensor.is_complex():
            refused.setdefault(tensor.dtype, name)
        elif not tensor.numel():
            message = f"{name} has no elements, and PopTorch takes no such tensor"
            yield IncompatibleIPUConfigError(message, code="empty-tensor", help="remove it, or put None in its place")
        elif not tensor.is_meta:
            yield from out_of_range(name, tensor)
    for dtype, name in refused.items():
        yield IncompatibleIPUConfigError(
            f"{name} is {str(dtype).replace('torch.', '')}, which an IPU does not have",
            code="ipu-dtype",
            help="use pairs of real numbers" if dtype.is_complex else 'set precision="float32" (or "float16")',
        )


def shared_buffers(model: nn.Module, rehearsal: Rehearsal | None) -> Iterator[HalError | HalWarning]:
    """PopTorch cannot share a buffer among modules. Copies can stand in, unless forward writes to the buffer."""
    names = defaultdict(list)
    for path, module in model.named_modules():
        for name, buffer in module.named_buffers(path, recurse=False, remove_duplicate=False):
            names[id(buffer)].append(name)
    for key, (first, *others) in names.items():
        if not others:
            continue
        shared = f"{first} and {others[0]} are one buffer"
        if rehearsal is not None and key in rehearsal.written:
            message = f"{shared}, and forward writes to it, but PopTorch cannot share a buffer"
            yield IncompatibleIPUConfigError(message, code="tied-weights", help="keep it in one module")
        else:
            message = f"{shared}, which PopTorch cannot share, so hal's own copy of the model has one for each"
            yield HalWarning(message, code="rewritten")


def spread_integers(model: nn.Module, plan: Plan, rehearsal: Rehearsal) -> Iterator[HalError]:
    """A changing integer buffer is read as its module begins and written as it ends, so both must be on one IPU."""
    for name, user in changing_integers(model, rehearsal).items():
        inside = [unit for unit in plan.units if not user or f"{unit.name}.".startswith(f"{user}.")]
        if len({ipu for unit in inside for ipu in plan.ipus_of(unit)}) > 1:
            message = (
                f"{name} holds integers that change, and is used in {user or 'the top module'}, across several IPUs"
            )
            help = "keep all uses of it inside one layer, or make it a buffer of floats"
            yield IncompatibleIPUConfigError(message, code="placement", help=help)
