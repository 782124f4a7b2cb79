"""A call of a model that trains: a forward that joins autograd, or a step."""

from __future__ import annotations

import inspect
from contextlib import suppress
from typing import Any, Mapping, Sequence

import torch
from torch import Tensor

from hal.compiler.selection import Selection
from hal.dispatch.dispatcher import Dispatcher
from hal.frontend.calls import Call
from hal.frontend.context import without_autocast
from hal.frontend.isolation import isolated
from hal.frontend.source import Source
from hal.jobs.train.autograd import run_with_gradients
from hal.jobs.train.carried import CarriedResident
from hal.jobs.train.graphs.splitting import Wanted
from hal.jobs.train.passes import BackwardVariant, ForwardVariant, Outcome
from hal.jobs.train.setup import detached_loss_error
from hal.jobs.train.source import TrainableSource, state_places
from hal.runtime.table import Table
from hal.runtime.variant import Retired, Variant
from hal.stages import uninterrupted


class TrainingDispatcher(Dispatcher):
    """With a `resident`, each call is a step. Without `has_gradients`, its calls come under `no_grad()`."""

    def __init__(
        self, selection: Selection, source: Source, resident: CarriedResident | None, has_gradients: bool
    ) -> None:
        super().__init__(selection, source)
        self._resident, self._has_gradients = resident, has_gradients

    def _bind(self, table: Table, args: Sequence[Any], kwargs: Mapping[str, Any]) -> Call:
        """A forward can tell whether gradients are on, so it is captured as it is called."""
        call = super()._bind(table, args, kwargs)
        return call if self._has_gradients else call.with_fields(tracked=None)

    def _run(self, table: Table, args: Sequence[Any], kwargs: Mapping[str, Any], key: Any) -> Any:
        variant: Any
        call, variant = self._find(table, self._bind(table, args, kwargs))
        if self._resident is None:
            return self._finish(table, call, variant, self._forward(table, call, variant, _primals(table, call)))
        with uninterrupted(), torch.no_grad():
            if isinstance(variant, ForwardVariant):
                return self._step_in_pytorch(table, args, kwargs, self._resident)
            with without_autocast():
                return self._finish(table, call, variant, self._resident.step(variant, _primals(table, call)))

    def _step_in_pytorch(
        self, table: Table, args: Sequence[Any], kwargs: Mapping[str, Any], resident: CarriedResident
    ) -> Any:
        """An optimizer may evaluate the model many times. The caller gets the first result."""
        optimizer, outputs = resident.optimizer, []
        earlier = {each: each.grad for group in optimizer.param_groups for each in group["params"]}

        def closure() -> Tensor:
            call, variant = self._find(table, self._bind(table, args, kwargs))
            for parameter, gradient in earlier.items():
                parameter.grad = None if gradient is None else gradient.clone()
            # As in a compiled step, a parameter that the optimizer does not hold gets no gradient.
            weights = _primals(table, call)[len(call.tensors) :]
            primals = [*call.tensors, *(weight if weight in earlier else weight.detach() for weight in weights)]
            with torch.enable_grad():
                results = self._forward(table, call, variant, primals)
            if not results[variant.results.loss].requires_grad:
                raise detached_loss_error()
            results[variant.results.loss].backward()
            outputs.append(self._finish(table, call, variant, [result.detach() for result in results]))
            return results[variant.results.loss].detach()

        resident.sync()
        try:
            if _needs_closure(optimizer):
                optimizer.step(closure)  # type: ignore[arg-type]
            else:  # Its hooks come before it would call one, and must see the gradients.
                closure()
                optimizer.step()
        except BaseException:
            for parameter, gradient in earlier.items():
                parameter.grad = gradient
            raise
        optimizer.zero_grad(set_to_none=True)
        return outputs[0]

    def _forward(self, table: Table, call: Call, variant: Any, primals: Sequence[Tensor]) -> list[Tensor]:
        state = {place: table.source.state[name] for place, name in state_places(call).items()}
        weights = {place: primals[place] for place in variant.split.joint.writes}

        def current(place: int) -> Tensor:
            tensor: Tensor = state[place].tensor if place in state else weights[place]
            return tensor

        with without_autocast():
            return run_with_gradients(variant, primals, self._backward, current)

    def _backward(
        self,
        variant: Any,
        wanted: Wanted,
        saved: Sequence[Tensor],
        grad_outputs: Sequence[Tensor],
        current: Mapping[int, Tensor],
    ) -> Outcome:
        def add(_: Any) -> None:
            with isolated(), self.selection.deadline():
                variant.add_backward(wanted)

        while True:
            with suppress(Retired), self.turn():
                if wanted in variant.backwards:
                    backward: BackwardVariant | None = variant.backwards[wanted]
                    return backward.outcome(saved, grad_outputs, current) if backward else Outcome({}, {})
            self.change(add)

    def _finish(self, table: Table, call: Call, variant: Variant, results: Sequence[Tensor]) -> Any:
        moved = [result.to(device) for result, device in zip(results, variant.results.devices)]
        return variant.results.unflatten(call, moved, table.source.state, self.model)


def _needs_closure(optimizer: Any) -> bool:
    closure = inspect.signature(type(optimizer).step).parameters.get("closure")
    return closure is not None and closure.default is closure.empty


def _primals(table: Table, call: Call) -> list[Tensor]:
    assert isinstance(table.source, TrainableSource)
    return [*call.tensors, *table.source.weights.values()]
