"""How a call's batch is cut up, and its results put together."""

from __future__ import annotations

from typing import Sequence

import torch
from torch import Tensor

from hal.plugin import Batching
from hal_ipu.config.settings import Settings


def batching_of(settings: Settings) -> Batching:
    """Micro-batches come by device iteration, then by accumulation step, then by replica."""
    replicas = settings.replicas

    def join(parts: Sequence[Tensor]) -> Tensor:
        if settings.output_mode == "final":
            parts = parts[-replicas:]
        elif settings.output_mode == "sum":
            parts = [sum(parts[r + replicas :: replicas], parts[r]) for r in range(replicas)]
        if len(parts) == 1:
            return parts[0]
        return torch.cat(list(parts)) if parts[0].dim() else torch.stack(list(parts))

    factors = [f"{settings.keys['device_iterations']}={settings.iterations}"]
    factors += [f"gradient_accumulation_steps={settings.accumulation}"] * settings.training
    factors += [f"{settings.keys['replication_factor']}={replicas}"]
    return Batching(settings.batch_factor, join, f"the factor is {' times '.join(factors)}", settings.iterations)


def micro_batches(inputs: Sequence[Tensor], factor: int) -> list[list[Tensor]]:
    """Each micro-batch's inputs."""
    return [[tensor if factor == 1 else tensor.chunk(factor)[index] for tensor in inputs] for index in range(factor)]
