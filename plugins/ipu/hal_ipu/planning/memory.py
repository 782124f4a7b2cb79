"""A lower bound on the bytes that weights need on an IPU."""

from __future__ import annotations

from typing import Any

from torch import Tensor, nn

from hal.plugin import Training
from hal_ipu.config.settings import Settings

_MK1_BYTES = 1216 * 262_144
_MK2_BYTES = 1472 * 638_976


def capacity(ipu_version: int | None) -> int:
    """One IPU's memory: its tiles times the bytes in each."""
    return _MK1_BYTES if ipu_version == 1 else _MK2_BYTES


def tensor_costs(model: nn.Module, settings: Settings, training: Training | None) -> dict[int, int]:
    """By the id of each of the model's tensors: the bytes of the tensor, its gradient and its optimizer state."""
    costs = {id(tensor): _own_bytes(tensor) for tensor in (*model.parameters(), *model.buffers())}
    if training is None:
        return costs
    options = settings.options
    groups = {id(parameter): group for group in training.optimizer.param_groups for parameter in group["params"]}
    for name, parameter in model.named_parameters():
        group = groups.get(id(training.tensors[name]))
        if group is None or not parameter.requires_grad:
            continue
        if settings.accumulation > 1:
            costs[id(parameter)] += _own_bytes(parameter)
        if not options.optimizer_state_offchip:
            state = parameter.numel() * _state_bytes(training.optimizer, group)
            costs[id(parameter)] += state // settings.replicas if options.replicated_tensor_sharding else state
    return costs


def in_mib(count: int) -> str:
    """A number of bytes as text, in MiB."""
    return f"{count / 2**20:,.0f} MiB"


def _own_bytes(tensor: Tensor) -> int:
    return tensor.numel() * min(tensor.element_size(), 4)


def _state_bytes(optimizer: Any, group: dict[str, Any]) -> int:
    """Bytes of optimizer state per element. State is float32, unless a PopTorch optimizer says otherwise."""
    if "betas" in group:
        kinds = ["first_order_momentum_accum_type", "second_order_momentum_accum_type"]
    else:
        kinds = ["second_order_momentum_accum_type"] * ("alpha" in group) + ["velocity_accum_type"] * bool(
            group.get("momentum")
        )
    return sum(2 if "16" in str(getattr(optimizer, kind, "")) else 4 for kind in kinds)
