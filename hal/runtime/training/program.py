"""A call of a model that trains: a forward that joins autograd, or a step."""

from __future__ import annotations

import inspect
from contextlib import suppress
from typing import Any, Mapping, Sequence

import torch
from torch import Tensor

from hal.compiler.selection import Selection
from hal.compiler.training.passes import ForwardVariant
from hal.compiler.variant import Retired, Variant
from hal.model.calls import Call
from hal.model.context import without_autocast
from hal.model.isolation import isolated
from hal.model.source import Source
from hal.model.trainable import TrainableSource
from hal.runtime.program import Program
from hal.runtime.table import Table
from hal.runtime.training.autograd import run_with_gradients
from hal.runtime.training.carried import CarriedResident
from hal.stages import uninterrupted


class TrainingProgram(Program):
    """With a `resident`, each call is a step."""

    def __init__(self, selection: Selection, source: Source, resident: CarriedResident | None) -> None:
        super().__init__(selection, source)
        self._resident = resident

    def _run(self, table: Table, args: Sequence[Any], kwargs: Mapping[str, Any], key: Any) -> Any:
        variant: Any
        call, variant = self._find(table, self._bind(table, args, kwargs))
        if self._resident is None:
            return self._finish(table, call, variant, self._forward(table, call, variant))
        self._warn_of_lost_gradients(table, call)
        with torch.inference_mode(False), torch.no_grad():
            if isinstance(variant, ForwardVariant):
                return self._step_in_pytorch(table, args, kwargs, self._resident)
            with without_autocast(), uninterrupted():
                return self._finish(table, call, variant, self._resident.step(variant, _primals(table, call)))

    def _step_in_pytorch(
        self, table: Table, args: Sequence[Any], kwargs: Mapping[str, Any], resident: CarriedResident
    ) -> Any:
        """An optimizer may evaluate the model many times. The caller gets the first result."""
        optimizer, outputs = resident.optimizer, []
        trained = [each for group in optimizer.param_groups for each in group["params"] if each.requires_grad]

        def closure() -> Tensor:
            call, variant = self._find(table, self._bind(table, args, kwargs))
            optimizer.zero_grad(set_to_none=True)
            with torch.enable_grad():
                results = self._forward(table, call, variant)
            results[variant.results.loss].backward(inputs=trained)
            outputs.append(self._finish(table, call, variant, [result.detach() for result in results]))
            return results[variant.results.loss].detach()

        resident.sync()
        try:
            if _needs_closure(optimizer):
                optimizer.step(closure)  # type: ignore[arg-type]
            else:  # Its hooks come before it would call one, and must see the gradients.
                closure()
                optimizer.step()
        finally:
            optimizer.zero_grad(set_to_none=True)
        return outputs[0]

    def _forward(self, table: Table, call: Call, variant: Any) -> list[Tensor]:
        with without_autocast():
            return run_with_gradients(variant, _primals(table, call), self._backward)

    def _backward(
        self, variant: Any, used: tuple[int, ...], saved: Sequence[Tensor], cotangents: Sequence[Tensor]
    ) -> dict[int, Tensor]:
        def add(_: Any) -> None:
            with isolated(), self.selection.deadline():
                variant.add_backward(used)

        while True:
            with suppress(Retired), self.turn():
                if used in variant.backwards:
                    backward = variant.backwards[used]
                    return backward.gradients(saved, cotangents) if backward else {}
            self.change(add)

    def _finish(self, table: Table, call: Call, variant: Variant, results: Sequence[Tensor]) -> Any:
        moved = [result.to(device) for result, device in zip(results, variant.results.devices)]
        return variant.results.unflatten(call, moved, table.source.state)


def _needs_closure(optimizer: Any) -> bool:
    closure = inspect.signature(type(optimizer).step).parameters.get("closure")
    return closure is not None and closure.default is closure.empty


def _primals(table: Table, call: Call) -> list[Tensor]:
    assert isinstance(table.source, TrainableSource)
    return [*call.tensors, *table.source.weights.values()]
