"""Taking a step that the core has compiled, with the weights and the optimizer's state as buffers on the device."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any, Callable, Sequence

import torch
from torch import Tensor, nn
from torch.optim import Optimizer

from hal.errors import ExecutionError
from hal.frontend.tensors import blank, plain, same_bits, type_of
from hal.frontend.watching import WriteMarks
from hal.jobs.train.optimizers import Group, Rule, groups_of
from hal.jobs.train.resident import LazyOptimizerState, Resident
from hal.jobs.train.step import run_step
from hal.runtime.buffer import Buffer
from hal.runtime.variant import Variant


class BufferResident(Resident):
    """Keeps the buffers of one compiled model's steps, whichever of its variants takes them.

    The caller's tensors have the last word: a weight that the caller has written to is sent to the device again.
    """

    def __init__(self, model: nn.Module, optimizer: Optimizer, syncs_weights: bool) -> None:
        super().__init__(model, optimizer, syncs_weights)
        self._weights: dict[int, _Weight] = {}
        self._moments = _DeviceMoments(optimizer, self.sync)

    def step(self, variant: Variant, primals: Sequence[Tensor]) -> list[Tensor]:
        """Take a step, and give the model's results. A step that fails changes nothing, unless the device loses it."""
        self.take_over()
        with self._atomic():
            step, draw = variant.layout
            groups, read = groups_of(self.optimizer), set(step.read)
            moments = {
                place: self._moments.of(primals[place], rule, groups[id(primals[place])])
                for place, rule in step.trained.items()
            }
            weights = {place: self._weight(primals[place], place in read) for place in (*step.trained, *step.frozen)}
            buffers = [moments[place].buffers[name] if name else weights[place].buffer for place, name in step.donated]
            buffers += [weights[place].buffer for place in step.frozen]
            settings = [each.rule.settings(groups[id(each.parameter)], each.steps) for each in moments.values()]
            try:
                results = run_step(variant, primals, [each() for each in draw], settings, buffers)
            except BaseException:
                if any(buffer.is_lost for buffer in buffers):
                    self._moments.lose(also_weights=any(weight.marks for weight in self._weights.values()))
                    self._weights.clear()
                raise
            for place, weight in weights.items():
                weight.after_step(is_updated=place in moments)
            for each in moments.values():
                each.steps += 1
            self._after_step()
            return results

    def _weight(self, tensor: Tensor, is_output_only: bool) -> _Weight:
        weight = self._weights.get(id(tensor))
        if weight is None or weight.is_output_only != is_output_only or not weight.is_valid():
            weight = self._weights[id(tensor)] = _Weight(tensor, Buffer(plain(tensor)), type_of(tensor), is_output_only)
        return weight

    def _write_weights(self) -> None:
        for key, weight in list(self._weights.items()):
            if weight.marks is not None and not (weight.is_valid() and weight.write_back()):
                del self._weights[key]

    def _release(self) -> None:
        self._weights.clear()
        self._moments.restore()


@dataclass
class _Weight:
    """One of the caller's tensors, and its buffer."""

    tensor: Tensor
    buffer: Buffer
    type: Any
    is_output_only: bool
    """Whether steps read the caller's tensor, so that the buffer is only donated memory for its next value."""
    marks: WriteMarks | None = None
    """The caller's tensor as it was when the buffer got ahead of it; None while the two are equal."""
    copy: Tensor | None = None
    """The buffer's value, if the host cannot look at the buffer's memory."""

    def is_valid(self) -> bool:
        """False if the caller has written to the tensor. Writes through `.data` show only in the values."""
        if self.marks is not None:
            return self.marks.hold()
        if self.is_output_only:
            return bool(self.type == type_of(self.tensor))
        value = self.buffer.peek() if self.copy is None else self.copy
        return value is not None and same_bits(value.to(self.tensor.device), plain(self.tensor))

    def after_step(self, is_updated: bool) -> None:
        if self.marks is None and is_updated:
            self.marks, self.copy = WriteMarks([self.tensor]), None
        elif self.marks is None and self.copy is None and self.buffer.peek() is None:
            self.copy = plain(self.tensor).clone()

    def write_back(self) -> bool:
        """Update the caller's tensor. False if the buffer is a mere copy on the same device, not worth keeping."""
        visible = self.buffer.peek()
        value = self.buffer.read() if visible is None else visible
        self.tensor.copy_(value)
        needs_copy = visible is None and not self.is_output_only
        self.marks, self.copy = None, value.to(self.tensor.device) if needs_copy else None
        return not (value is self.buffer.handle and value.device == self.tensor.device)


@dataclass
class _Moments:
    """One parameter's optimizer state."""

    parameter: Tensor
    rule: Rule
    steps: int
    buffers: dict[str, Buffer]


class _DeviceMoments:
    """While moments are on the device, `optimizer.state` is a `LazyOptimizerState`, which calls `sync` for them."""

    def __init__(self, optimizer: Optimizer, sync: Callable[[], None]) -> None:
        self._optimizer, self._sync = optimizer, sync
        self._moments: dict[int, _Moments] = {}
        self._lazy_state: Any = None
        self._is_lost = False

    def of(self, parameter: Tensor, rule: Rule, group: Group) -> _Moments:
        """A parameter's moments. If the optimizer still has them, they are taken from it."""
        state, moments = self._host_state(), self._moments.get(id(parameter))
        if moments is not None and moments.rule == rule:
            return moments
        if moments is not None:
            self._bring_back(moments, state, group)
        own, like = state.get(parameter, {}), (parameter.shape, parameter.dtype, parameter.device)
        buffers = {name: Buffer(blank(*like) if own.get(name) is None else plain(own[name])) for name in rule.moments}
        moments = self._moments[id(parameter)] = _Moments(parameter, rule, rule.steps_in(own), buffers)
        if parameter in state:  # A new dict, since a state dict that the caller has kept shares the old one.
            state[parameter] = {name: value for name, value in own.items() if name not in buffers}
        return moments

    def restore(self) -> None:
        """Give the optimizer its own state again."""
        if self._optimizer.state is self._lazy_state:
            state, groups = self._host_state(), groups_of(self._optimizer)
            for moments in list(self._moments.values()):
                self._bring_back(moments, state, groups.get(id(moments.parameter), {}))
            self._optimizer.state = state
        self._moments.clear()

    def lose(self, also_weights: bool) -> None:
        """Forget the moments, after a step that failed and used up its buffers."""
        self._is_lost = also_weights or any(each.steps and each.buffers for each in self._moments.values())
        self._moments.clear()

    def _host_state(self) -> Any:
        optimizer: Any = self._optimizer
        if optimizer.state is not self._lazy_state:  # The optimizer is new, or `load_state_dict` replaced its state.
            state = optimizer.state.restored() if isinstance(optimizer.state, LazyOptimizerState) else optimizer.state
            self._lazy_state = optimizer.state = LazyOptimizerState(state, self._sync)
            self._moments, self._is_lost = {}, False
        if self._is_lost:
            message = "a step failed on the device, and the state of the training was lost with it"
            help = "load the state dicts of the model and the optimizer from a checkpoint"
            raise ExecutionError(message, code="state-lost", help=help, stage="run")
        return self._lazy_state.state

    def _bring_back(self, moments: _Moments, state: Any, group: Group) -> None:
        parameter = moments.parameter
        if moments.steps and moments.buffers:
            counter = moments.rule.counter(moments.steps, group, parameter)
            tensors = {name: torch.empty_like(parameter).copy_(each.read()) for name, each in moments.buffers.items()}
            state[parameter] = {**state.get(parameter, {}), **counter, **tensors}
        del self._moments[id(parameter)]
