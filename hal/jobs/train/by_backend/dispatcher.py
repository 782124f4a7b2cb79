"""Steps that a backend takes by itself."""

from __future__ import annotations

from typing import Any, Callable, NamedTuple, TypeVar

from torch import Tensor, nn
from torch.optim import Optimizer

from hal.compiler.selection import Selection
from hal.contract.records import Training
from hal.dispatch.dispatcher import Dispatcher
from hal.dispatch.variants import Variants
from hal.errors import HalError, InputError
from hal.frontend.calls import Call
from hal.frontend.source import Source
from hal.frontend.tensors import checksum, is_dense
from hal.frontend.writes import WriteMarks
from hal.jobs.train.optimizers import groups_of
from hal.jobs.train.resident import Resident
from hal.jobs.train.stand_in import StandInState
from hal.runtime.table import Table
from hal.runtime.variant import Variant
from hal.stages import uninterrupted

T = TypeVar("T")


class _Holder(NamedTuple):
    """The variant that has the newest state. `ownership` keeps its executable open."""

    variant: Variant
    ownership: object
    training: Training
    guarded: WriteMarks
    stand_in: StandInState


class BackendResident(Resident):
    """The state lies in the executable that took the last step. It goes to another by way of the caller's."""

    def __init__(self, model: nn.Module, optimizer: Optimizer, syncs_weights: bool) -> None:
        super().__init__(model, optimizer, syncs_weights)
        self._holder: _Holder | None = None
        self._behind: dict[str, WriteMarks] = {}
        """The caller's tensors as they were when they fell behind."""
        self._checksums: list[int] = []
        """Those of the caller's tensors as they last caught up."""

    def step(self, source: Source, variant: Variant, run: Callable[[], T]) -> T:
        """Take a step by calling `run`, and note that the variant now has the newest state."""
        assert source.training is not None
        optimizer: Any = self.optimizer
        self.take_over()
        with self._lock, uninterrupted():
            if not self._is_held_by(variant):
                self.sync()
                if isinstance(optimizer.state, StandInState):  # Another compiled model has stepped with it.
                    optimizer.state.restored()
            results, guarded = run(), source.survey.weights
            if variant.keeps_training_state and self._holder is None:
                optimizer.state = StandInState(optimizer.state, self.sync)
                self._holder = _Holder(variant, variant.hold(), source.training, guarded, optimizer.state)
            if self._holder is not None and not self._behind:
                self._behind = {name: WriteMarks([tensor]) for name, tensor in source.training.tensors.items()}
            with self._atomic():
                self._after_step()
            guarded.marks = guarded.read()  # The step's own writes must not trip the guards.
            return results

    def _is_held_by(self, variant: Variant) -> bool:
        """Not if the caller has since loaded another optimizer state, or written to a weight through `.data`."""
        holder: Any = self._holder
        if holder is None or holder.variant is not variant or holder.stand_in is not self.optimizer.state:
            return False
        return bool(self._behind) or _checksums_of(holder.training) == self._checksums

    def _write_weights(self) -> None:
        """A tensor that the caller has written to meanwhile keeps that value."""
        holder, behind = self._holder, self._behind
        if holder is None or not behind:
            return
        values, were_guarded = (
            self._from_device(holder.variant.read_weights),
            holder.guarded.read() == holder.guarded.marks,
        )
        for name, value in values.items():
            if behind[name].read() == behind[name].marks:
                holder.training.tensors[name].copy_(value)
        self._behind, self._checksums = {}, _checksums_of(holder.training)
        if were_guarded:
            holder.guarded.marks = holder.guarded.read()

    def _release(self) -> None:
        holder = self._holder
        if holder is not None:
            for name, own in self._from_device(holder.variant.release_optimizer).items():
                holder.stand_in.state[holder.training.tensors[name]] = dict(own)
            self._forget(holder)

    def _from_device(self, read: Callable[[], T]) -> T:
        try:
            return read()
        except HalError as error:
            error.notes.append("what the steps had left on the device is lost: load a checkpoint")
            assert self._holder is not None
            self._forget(self._holder)
            raise

    def _forget(self, holder: _Holder) -> None:
        optimizer: Any = self.optimizer
        if optimizer.state is holder.stand_in:
            optimizer.state = holder.stand_in.state
        self._holder, self._behind = None, {}


def _checksums_of(training: Training) -> list[int]:
    return [checksum(tensor) for tensor in training.tensors.values() if is_dense(tensor)]


class BackendDispatcher(Dispatcher):
    """Each call is a step."""

    def __init__(self, selection: Selection, source: Source, resident: BackendResident) -> None:
        super().__init__(selection, source)
        self.resident = resident

    def change(self, action: Callable[[Variants], T]) -> T:
        """Whatever is compiled, refreshed or saved starts from the caller's model and optimizer."""

        def after_sync(variants: Variants) -> T:
            self.resident.take_over()
            self.resident.sync()
            return action(variants)

        return super().change(after_sync)

    def _find(self, table: Table, given: Call) -> tuple[Call, Variant]:
        self._refuse_lost_gradients(table, given)
        return super()._find(table, given)

    def _refuse_lost_gradients(self, table: Table, call: Call) -> None:
        """The backend's step starts from no gradient and keeps its own, so refuse what would be lost."""
        assert table.source.training is not None
        for place, tensor in enumerate(call.tensors):
            if tensor.requires_grad:
                name = call.spec.tensor_names()[place]
                message = f"the input {name} requires a gradient, which a step of this backend cannot give"
                raise self._refusal(message, "pass tensor.detach(); or move what computes it into the model")
        groups = groups_of(self.resident.optimizer)
        for name, tensor in table.source.training.tensors.items():
            if id(tensor) in groups and tensor.grad is not None and tensor.grad.any():
                message = f"{name} has a .grad from before the step, which a step of this backend cannot include"
                raise self._refusal(message, "call optimizer.step() to apply it, and then optimizer.zero_grad()")

    def _refusal(self, message: str, help: str) -> InputError:
        return InputError(message, code="not-supported", help=help, backend=self._backend.name, stage="inputs")

    def _execute(self, source: Source, variant: Variant, inputs: list[Tensor]) -> list[Tensor]:
        execute = super()._execute
        return self.resident.step(source, variant, lambda: execute(source, variant, inputs))


def program_for(selection: Selection, source: Source) -> Dispatcher:
    """A new one, for inference or for a backend that trains by itself."""
    if source.training is None:
        return Dispatcher(selection, source)
    resident = BackendResident(source.model, source.training.optimizer, selection.config.sync_weights)
    return BackendDispatcher(selection, source, resident)
