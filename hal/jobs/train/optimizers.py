"""The updates of SGD, Adam and AdamW as functions of tensors, so that they can be part of a program.

Hyperparameters are arguments of the program, since a scheduler changes them. Each parameter has one row of them.
"""

from __future__ import annotations

import math
from dataclasses import dataclass
from typing import Any, Dict, Mapping, Sequence

import torch
from torch import Tensor
from torch.optim import Optimizer

from hal._torch.autograd import global_step_hooks, has_gradient_hooks, has_own_step, step_hooks
from hal.jobs.forward.lost_gradients import OWN_STEP_HOOKS

Group = Dict[str, Any]

SETTINGS = 9
"""The number of hyperparameters in a row."""


@dataclass(frozen=True)
class Rule:
    """An update rule, which is compiled into the program. This one is SGD without momentum.

    A row starts with the factor on the old weight, the learning rate and the weight decay.
    """

    maximizes: bool
    penalizes: bool
    """Whether weight decay is an L2 penalty, which is added to the gradient."""

    @property
    def moments(self) -> tuple[str, ...]:
        """The tensors that the optimizer's state has for each parameter."""
        return ()

    def settings(self, group: Group, steps: int) -> list[float]:
        """The row of hyperparameters for the step that follows `steps` earlier ones."""
        return _row(1, group["lr"], group["weight_decay"])

    def revealing(self) -> list[float]:
        """Hyperparameters under which the new weight is the gradient, so that verification can read it."""
        return _row(0, 1 if self.maximizes else -1, 0, *self._without_momentum())

    def updated(self, weight: Tensor, gradient: Tensor, row: Tensor, *moments: Tensor) -> list[Tensor]:
        """The new weight, and then the new moments. It computes in float32 at least."""
        dtype = torch.promote_types(weight.dtype, torch.float32)
        wide, gradient, row, *wide_moments = (tensor.to(dtype) for tensor in (weight, gradient, row, *moments))
        kept, rate, decay, *own = (row[index] for index in range(SETTINGS))
        gradient = -gradient if self.maximizes else gradient
        direction, *new = self._direction(gradient + wide * decay if self.penalizes else gradient, own, wide_moments)
        return [tensor.to(weight.dtype) for tensor in (wide * kept - direction * rate, *new)]

    def steps_in(self, state: Mapping[str, Any]) -> int:
        """The number of steps so far, as far as a parameter's state tells."""
        return int(any(state.get(name) is not None for name in self.moments))

    def counter(self, steps: int, group: Group, parameter: Tensor) -> dict[str, Tensor]:
        """The entries of a parameter's optimizer state that are not moments."""
        return {}

    def _direction(self, gradient: Tensor, own: Sequence[Tensor], moments: Sequence[Tensor]) -> list[Tensor]:
        """The update's direction, and then the new moments. `own` has the rule's further hyperparameters."""
        return [gradient]

    def _without_momentum(self) -> Sequence[float]:
        """Hyperparameters that turn momentum off."""
        return ()


@dataclass(frozen=True)
class Momentum(Rule):
    """SGD with momentum."""

    @property
    def moments(self) -> tuple[str, ...]:
        return ("momentum_buffer",)

    def settings(self, group: Group, steps: int) -> list[float]:
        mixing = (group["momentum"], 1 - group["dampening"]) if steps else (0, 1)
        direction = (1, group["momentum"]) if group["nesterov"] else (0, 1)
        return _row(1, group["lr"], group["weight_decay"], *mixing, *direction)

    def _direction(self, gradient: Tensor, own: Sequence[Tensor], moments: Sequence[Tensor]) -> list[Tensor]:
        momentum, undampened, of_gradient, of_buffer = own[:4]
        buffer = moments[0] * momentum + gradient * undampened
        return [gradient * of_gradient + buffer * of_buffer, buffer]

    def _without_momentum(self) -> Sequence[float]:
        return 0, 1, 0, 1


@dataclass(frozen=True)
class Adam(Rule):
    """AdamW; or Adam, whose weight decay is an L2 penalty, if it `penalizes`."""

    amsgrad: bool

    @property
    def moments(self) -> tuple[str, ...]:
        return ("exp_avg", "exp_avg_sq", "max_exp_avg_sq")[: 2 + self.amsgrad]

    def settings(self, group: Group, steps: int) -> list[float]:
        rate, decay, beta1, beta2 = map(float, (group["lr"], group["weight_decay"], *group["betas"]))
        kept = 1 if self.penalizes else 1 - rate * decay
        rate, bias_correction = rate / (1 - beta1 ** (steps + 1)), 1 / math.sqrt(1 - beta2 ** (steps + 1))
        return _row(kept, rate, decay, beta1, 1 - beta1, beta2, 1 - beta2, bias_correction, group["eps"])

    def steps_in(self, state: Mapping[str, Any]) -> int:
        return int(state.get("step", 0))

    def counter(self, steps: int, group: Group, parameter: Tensor) -> dict[str, Tensor]:
        device = parameter.device if group.get("fused") or group.get("capturable") else "cpu"
        return {"step": torch.tensor(steps, dtype=torch.float32, device=device)}

    def _direction(self, gradient: Tensor, own: Sequence[Tensor], moments: Sequence[Tensor]) -> list[Tensor]:
        beta1, one_minus_beta1, beta2, one_minus_beta2, bias_correction, eps = own
        mean = moments[0] * beta1 + gradient * one_minus_beta1
        squares = [moments[1] * beta2 + gradient * one_minus_beta2 * gradient]
        squares += [torch.maximum(moments[2], squares[0])] if self.amsgrad else []
        return [mean / (squares[-1].sqrt() * bias_correction + eps), mean, *squares]

    def _without_momentum(self) -> Sequence[float]:
        return 0, 1, 1, 0, 0, 1


def settings_dtype(weights: Sequence[Tensor]) -> torch.dtype:
    """float32, unless a weight needs more: not every device has float64."""
    return torch.float64 if any(weight.dtype == torch.float64 for weight in weights) else torch.float32


def settings_table(rows: Sequence[Sequence[float]], weights: Sequence[Tensor]) -> Tensor:
    """The rows of hyperparameters as one tensor, on the weights' device."""
    return torch.tensor(rows, dtype=settings_dtype(weights), device=weights[0].device)


def rule_of(optimizer: Optimizer, group: Group) -> Rule:
    """The update rule of one parameter group, for an optimizer that has no `obstacle`."""
    maximizes, decays = bool(group["maximize"]), bool(group["weight_decay"])
    if type(optimizer) is torch.optim.SGD:
        return (Momentum if group["momentum"] else Rule)(maximizes, decays)
    is_decoupled = group.get("decoupled_weight_decay", type(optimizer) is torch.optim.AdamW)
    return Adam(maximizes, decays and not is_decoupled, bool(group["amsgrad"]))


def structure_of(optimizer: Optimizer) -> tuple[Any, ...]:
    """What no program can take as an argument: each group's parameters, its switches, and whether it has momentum."""
    return tuple(
        (*map(id, group["params"]), bool(group.get("momentum")), *sorted(key for key in group if group[key] is True))
        for group in optimizer.param_groups
    )


def groups_of(optimizer: Optimizer) -> dict[int, Group]:
    """Each parameter's group, by the parameter's id. Do not keep it: loading a state dict replaces the groups."""
    return {id(parameter): group for group in optimizer.param_groups for parameter in group["params"]}


def obstacle(optimizer: Optimizer) -> str | None:
    """Why the optimizer's update cannot be compiled; None if it can."""
    parameters = [parameter for group in optimizer.param_groups for parameter in group["params"]]
    if type(optimizer) not in (torch.optim.SGD, torch.optim.Adam, torch.optim.AdamW):
        return "only torch's own SGD, Adam and AdamW are compiled"
    hooks = {*step_hooks(optimizer), *global_step_hooks()} - OWN_STEP_HOOKS
    if hooks or has_own_step(optimizer) or any(map(has_gradient_hooks, parameters)):
        return "it or one of its parameters has a hook"
    if any(parameter.grad is not None for parameter in parameters):
        return "a parameter has a .grad from before the step"
    addresses = [parameter.data_ptr() for parameter in parameters if parameter.numel()]
    if len(set(addresses)) < len(addresses) or any(parameter.is_complex() for parameter in parameters):
        return "a parameter is complex, or has another's memory"
    return None


def _row(*values: Any) -> list[float]:
    return [*map(float, values), *[0.0] * (SETTINGS - len(values))]
