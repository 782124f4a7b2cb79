"""An optimizer's state on the device."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any, Callable

import torch
from torch import Tensor
from torch.optim import Optimizer

from hal.errors import ExecutionError
from hal.frontend.tensors import blank, plain
from hal.jobs.train.held import Held
from hal.jobs.train.optimizers import Group, Rule, groups_of
from hal.jobs.train.stand_in import StandInState


@dataclass
class Moments:
    """One parameter's optimizer state."""

    parameter: Tensor
    rule: Rule
    steps: int
    held: dict[str, Held]


class DeviceMoments:
    """While moments are on the device, `optimizer.state` is a stand-in whose first use calls `sync` to fetch them."""

    def __init__(self, optimizer: Optimizer, sync: Callable[[], None]) -> None:
        self._optimizer, self._sync = optimizer, sync
        self._moments: dict[int, Moments] = {}
        self._stand_in: Any = None
        self._is_lost = False

    def of(self, parameter: Tensor, rule: Rule, group: Group, hold: Callable[[Tensor], Held]) -> Moments:
        """A parameter's moments. If they are not on the device yet, `hold` takes them there."""
        state, moments = self._host_state(), self._moments.get(id(parameter))
        if moments is not None and moments.rule == rule:
            return moments
        if moments is not None:
            self._bring_back(moments, state, group)
        own, like = state.get(parameter, {}), (parameter.shape, parameter.dtype, parameter.device)
        held = {name: hold(blank(*like) if own.get(name) is None else plain(own[name])) for name in rule.moments}
        moments = self._moments[id(parameter)] = Moments(parameter, rule, rule.steps_in(own), held)
        if parameter in state:  # A new dict, since a state dict that the caller has kept shares the old one.
            state[parameter] = {name: value for name, value in own.items() if name not in held}
        return moments

    def restore(self) -> None:
        """Give the optimizer its own state again."""
        if self._optimizer.state is self._stand_in:
            state, groups = self._host_state(), groups_of(self._optimizer)
            for moments in list(self._moments.values()):
                self._bring_back(moments, state, groups.get(id(moments.parameter), {}))
            self._optimizer.state = state
        self._moments.clear()

    def lose(self, also_weights: bool) -> None:
        """Forget the moments, after a step that failed and used up its handles."""
        self._is_lost = also_weights or any(each.steps and each.held for each in self._moments.values())
        self._moments.clear()

    def _host_state(self) -> Any:
        optimizer: Any = self._optimizer
        if optimizer.state is not self._stand_in:  # It is new, or `load_state_dict` has replaced it.
            state = optimizer.state.restored() if isinstance(optimizer.state, StandInState) else optimizer.state
            self._stand_in = optimizer.state = StandInState(state, self._sync)
            self._moments, self._is_lost = {}, False
        if self._is_lost:
            message = "a step failed on the device, and the state of the training was lost with it"
            help = "load the state dicts of the model and the optimizer from a checkpoint"
            raise ExecutionError(message, code="state-lost", help=help, stage="run")
        return self._stand_in.state

    def _bring_back(self, moments: Moments, state: Any, group: Group) -> None:
        parameter = moments.parameter
        if moments.steps and moments.held:
            counter = moments.rule.counter(moments.steps, group, parameter)
            tensors = {name: torch.empty_like(parameter).copy_(held.get()) for name, held in moments.held.items()}
            state[parameter] = {**state.get(parameter, {}), **counter, **tensors}
        del self._moments[id(parameter)]
