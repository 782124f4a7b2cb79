"""The source for a backend that trains by itself. Its request has the optimizer and the model's own tensors."""

from __future__ import annotations

from dataclasses import replace
from typing import Any, Collection, Mapping, Sequence

from torch import nn

from hal._torch.autograd import has_gradient_hooks, step_hooks
from hal.contract.records import Training
from hal.errors import IncompatibleConfigError
from hal.frontend.calls import Call
from hal.frontend.eager import EagerRun
from hal.frontend.effects import Effect
from hal.frontend.results import ResultSpec
from hal.frontend.shadow import slots
from hal.frontend.source import Source, without_hook_effects
from hal.frontend.watching import WriteMarks
from hal.jobs.train.setup import optimizer_for, with_loss


class BackendSource(Source):
    """`optimizer` is as the config gives it."""

    keeps_modes = updates_weights = True
    why_fixed_sizes = "training has no symbolic sizes"
    weight_marks = WriteMarks

    def __init__(self, model: nn.Module, optimizer: Any, state: Collection[str] = (), mutating: bool = False) -> None:
        self._optimizer = optimizer
        super().__init__(model, None, state, mutating)

    def _read(self, state: Collection[str], mutating: bool, effects: tuple[Effect, ...]) -> None:
        self._optimizer = optimizer = optimizer_for(self.model, self._optimizer)
        trained = [parameter for parameter in self.model.parameters() if parameter.requires_grad]
        if step_hooks(optimizer) or any(map(has_gradient_hooks, trained)):
            raise IncompatibleConfigError(
                "a parameter has a gradient hook, or the optimizer a step hook, and a compiled step cannot call them",
                help="remove the hooks; act on the weights between calls instead",
            )
        self.training = Training(optimizer, {name: slot.tensor for name, slot in slots(self.model).items()})
        super()._read(state, mutating, effects)

    def new_state(self, run: EagerRun) -> Sequence[str]:
        """There is none, since the backend updates buffers in place by itself. Any other write is refused."""
        parameters = [name for name in run.written if isinstance(self.training.tensors[name], nn.Parameter)]
        for name in (*parameters, *run.reassigned):
            raise IncompatibleConfigError(
                f"forward writes to {name}, which cannot be followed in training, where only buffers may change,"
                " and only in place",
                help="return the new value instead of writing it",
            )
        return ()

    def run_eager(self, call: Call) -> EagerRun:
        run = super().run_eager(call)
        return with_loss(replace(run, effects=without_hook_effects(self.model, run.effects)))

    def request_fields(self, results: ResultSpec | None) -> Mapping[str, Any]:
        return {"training": replace(self.training, loss=results.loss if results else 0)}
