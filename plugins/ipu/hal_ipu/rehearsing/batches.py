"""How a call's batch is cut up, and its results put together."""

from __future__ import annotations

from typing import Sequence

import torch
from torch import Tensor

from hal_ipu.config.settings import Settings


def micro_batches(inputs: Sequence[Tensor], factor: int) -> list[list[Tensor]]:
    """Each micro-batch's inputs. They come by device iteration, then by accumulation step, then by replica."""
    chunks = [[tensor] if factor == 1 else tensor.chunk(factor) for tensor in inputs]
    return [[parts[index] for parts in chunks] for index in range(factor)]


def join(settings: Settings, parts: Sequence[Tensor]) -> Tensor:
    """One result, from that of each micro-batch."""
    replicas = settings.replicas
    if settings.output_mode == "final":
        parts = parts[-replicas:]
    elif settings.output_mode == "sum":
        parts = [sum(parts[r + replicas :: replicas], parts[r]) for r in range(replicas)]
    if len(parts) == 1:
        return parts[0]
    return torch.cat(list(parts)) if parts[0].dim() else torch.stack(list(parts))


def explain_factor(settings: Settings) -> str:
    """Where the number of micro-batches comes from."""
    factors = [f"{settings.keys['device_iterations']}={settings.iterations}"]
    factors += [f"gradient_accumulation_steps={settings.accumulation}"] * settings.training
    factors += [f"{settings.keys['replication_factor']}={settings.replicas}"]
    return f"the factor is {' times '.join(factors)}"
