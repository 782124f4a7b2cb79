"""One micro-batch on the CPU, to learn the order of the modules and the operators that they use."""

from __future__ import annotations

from typing import NamedTuple

import torch

from hal.plugin import Request
from hal_ipu.config.settings import Settings
from hal_ipu.running.arithmetic import IpuArithmetic
from hal_ipu.running.batches import micro_batches


class Rehearsal(NamedTuple):
    """What the run showed."""

    calls: list[str]
    operators: dict[str, list[str]]
    dtypes: list[torch.dtype]
    """Of the results, before any narrowing."""


def rehearse(request: Request, settings: Settings) -> Rehearsal:
    """Run the request's first micro-batch, and leave no trace."""
    arithmetic = IpuArithmetic()
    saved = [(buffer, buffer.data) for buffer in request.model.buffers()] if settings.training else []
    try:
        for buffer, data in saved:
            buffer.data = data.clone()
        inputs = micro_batches(request.inputs or (), settings.batch_factor)[0]
        with torch.no_grad(), arithmetic.watching(request.model):
            results = request.module(*inputs)
    finally:
        for buffer, data in saved:
            buffer.data = data
    return Rehearsal(arithmetic.calls, arithmetic.operators, [result.dtype for result in results])
