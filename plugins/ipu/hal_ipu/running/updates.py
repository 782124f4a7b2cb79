"""A weight update as the device makes it, in PyTorch; and the optimizer's state in PopART's terms."""

from __future__ import annotations

import itertools
import math
from typing import Any, Mapping

import torch
from torch import Tensor

from hal import ConfigError
from hal.plugin import Training

_SEPARATOR = "___"
_SGD = {"Accl1": "momentum_buffer"}
_COMBINED_SGD = {"Accl": "momentum_buffer"}
_ADAM = {"Accl1": "exp_avg", "Accl2": "exp_avg_sq", "Step": "step"}
_RMSPROP = {"Accl1": "square_avg", "Accl2": "grad_avg", "Accl3": "momentum_buffer"}


def update(training: Training, max_grad_norm: float | None) -> None:
    """Take the optimizer's step, with the gradients that the parameters have."""
    adopt_checkpoint(training)
    limit = clipping_of(training.optimizer, max_grad_norm)
    held = [parameter for group in training.optimizer.param_groups for parameter in group["params"]]
    gradients = [parameter.grad for parameter in held if parameter.grad is not None]
    if limit < math.inf and gradients:
        norm = float(torch.stack([gradient.float().norm() for gradient in gradients]).norm())
        for gradient in gradients:
            gradient.mul_(limit / max(norm, limit))
    for parameter, state in training.optimizer.state.items():
        state.update(
            {key: each.to(parameter) for key, each in state.items() if key != "step" and torch.is_tensor(each)}
        )
    training.optimizer.step()


def clipping_of(optimizer: Any, max_grad_norm: float | None) -> float:
    """The option's limit, or else that of one of PopTorch's own optimizers."""
    return float(max_grad_norm or getattr(optimizer, "max_grad_norm", math.inf))


def adopt_checkpoint(training: Training) -> None:
    """Convert a checkpoint that PopTorch wrote, whose optimizer state has PopART's names, to torch's layout."""
    optimizer: Any = training.optimizer
    theirs = optimizer.get_state_dict().get("ipu_state") if hasattr(optimizer, "get_state_dict") else None
    if not theirs:
        return
    groups = {id(parameter): group for group in optimizer.param_groups for parameter in group["params"]}
    held, state = [name for name, each in training.tensors.items() if id(each) in groups], by_weight(theirs)
    for name, own in zip(_matched(list(state), held), state.values()):
        parameter = training.tensors[name]
        optimizer.state[parameter] = from_popart(own, parameter.data, groups[id(parameter)], optimizer)
    optimizer.set_state_dict({"ipu_state": None, "ipu_param": None})


def _matched(theirs: list[str], ours: list[str]) -> list[str]:
    """hal's name for each of the checkpoint's names. Either model may have been inside wrappers, as for a loss."""
    depths = (range(min(name.count(".") for name in names) + 1) for names in (theirs, ours))
    for their_depth, our_depth in sorted(itertools.product(*depths), key=sum):
        known = {name.split(".", our_depth)[-1]: name for name in ours}
        found = [known.get(name.split(".", their_depth)[-1], "") for name in theirs]
        if all(found) and len(known) == len(ours) and len(set(found)) == len(found):
            return found
    raise ConfigError(
        f"the optimizer's checkpoint is for other weights, such as {theirs[0]}, and this model has {ours[0]}",
        code="invalid-value",
        help="load one that was made with this model",
    )


def by_weight(state: Mapping[str, Tensor]) -> dict[str, dict[str, Tensor]]:
    """PopART names each tensor of the state for its role and its weight, as in "Accl1___head.bias"."""
    found: dict[str, dict[str, Tensor]] = {}
    for key, tensor in state.items():
        role, _, name = key.partition(_SEPARATOR)
        if name:  # Automatic loss scaling has a tensor that is no weight's.
            found.setdefault(name, {})[role] = tensor
    return found


def from_popart(own: Mapping[str, Tensor], weight: Tensor, group: Mapping[str, Any], optimizer: Any) -> dict[str, Any]:
    """One weight's state, by role, in torch's form; but always in float32, which keeps small moments."""
    scale, offset = _scale_and_offset(weight, group, optimizer)
    state = {key: (own[role].float() - offset) / scale for role, key in _roles(optimizer).items() if role in own}
    if isinstance(optimizer, torch.optim.RMSprop):
        state["step"] = torch.zeros(())  # torch counts the steps, and has no use for the count.
    return state


def write_popart(
    own: Mapping[str, Tensor], state: Mapping[str, Any], weight: Tensor, group: Mapping[str, Any], optimizer: Any
) -> None:
    """The inverse of `from_popart`, into `own`. What the state lacks is as before the first step."""
    for role, key in _roles(optimizer).items():
        if role in own:
            first = float(key == "square_avg" and getattr(optimizer, "use_tf_variant", False))
            value = torch.as_tensor(first if state.get(key) is None else state[key]).to("cpu", torch.float32)
            scale, offset = _scale_and_offset(weight, group, optimizer)
            own[role].copy_(value * scale + offset)


def _roles(optimizer: Any) -> Mapping[str, str]:
    if isinstance(optimizer, torch.optim.SGD):
        return _COMBINED_SGD if getattr(optimizer, "use_combined_accum", False) else _SGD
    return _RMSPROP if isinstance(optimizer, torch.optim.RMSprop) else _ADAM


def _scale_and_offset(weight: Tensor, group: Mapping[str, Any], optimizer: Any) -> tuple[float, Any]:
    """SGD's velocity is scaled. Combined with the accumulator, it has the next step's momentum and decay in it too."""
    if not isinstance(optimizer, torch.optim.SGD):
        return 1.0, 0.0
    if not getattr(optimizer, "use_combined_accum", False):
        return getattr(optimizer, "loss_scaling", 1.0), 0.0
    scale = group.get("velocity_scaling", 1.0)
    return scale * (group["momentum"] or 1.0), scale * (1 - group["dampening"]) * group["weight_decay"] * weight.float()
