"""Steps that a backend takes by itself."""

from __future__ import annotations

from typing import Any, Callable, Mapping, NamedTuple, Sequence, TypeVar

from torch import Tensor, nn
from torch.optim import Optimizer

from hal.compiler.selection import Selection
from hal.contract.records import Training
from hal.dispatch.dispatcher import Dispatcher
from hal.dispatch.variants import Variants
from hal.errors import HalError, HalWarning, InputError
from hal.frontend.calls import Call
from hal.frontend.context import without_autocast
from hal.frontend.tensors import checksum, is_dense, plain
from hal.frontend.watching import WriteMarks
from hal.jobs.train.by_backend.job import backend_step_job, keeps_state
from hal.jobs.train.by_backend.source import BackendSource
from hal.jobs.train.optimizers import groups_of
from hal.jobs.train.resident import LazyOptimizerState, Resident
from hal.runtime.buffer import Owner
from hal.runtime.table import Table
from hal.runtime.variant import Variant
from hal.stages import uninterrupted

T = TypeVar("T")


class _Holder(NamedTuple):
    """The variant that has the newest state. `owner` keeps its executable open."""

    variant: Variant
    owner: Owner
    training: Training
    guarded: WriteMarks
    lazy_state: LazyOptimizerState


class BackendResident(Resident):
    """The executable that took the last step has the state. Another gets it by way of the caller's tensors."""

    def __init__(self, model: nn.Module, optimizer: Optimizer, syncs_weights: bool) -> None:
        super().__init__(model, optimizer, syncs_weights)
        self._holder: _Holder | None = None
        self._behind: dict[str, WriteMarks] = {}
        """The caller's tensors as they were when they fell behind."""
        self._checksums: list[int] = []
        """The checksums of the caller's tensors as they last caught up."""

    def step(self, source: BackendSource, variant: Variant, inputs: Sequence[Tensor]) -> list[Tensor]:
        """Take a step, and note that the variant now has the newest state."""
        optimizer: Any = self.optimizer
        self.take_over()
        with self._lock, uninterrupted():
            if not self._is_held_by(variant):
                self.sync()
                if isinstance(optimizer.state, LazyOptimizerState):  # Another compiled model has stepped with it.
                    optimizer.state.restored()
            results, guarded = variant.run(inputs), source.survey.weights
            if keeps_state(variant) and self._holder is None:
                optimizer.state = LazyOptimizerState(optimizer.state, self.sync)
                self._holder = _Holder(variant, variant.owner(), source.training, guarded, optimizer.state)
            if self._holder is not None and not self._behind:
                self._behind = {name: WriteMarks([tensor]) for name, tensor in source.training.tensors.items()}
            with self._atomic():
                self._after_step()
            guarded.marks = guarded.read()  # The step's own writes must not trip the guards.
            return results

    def _is_held_by(self, variant: Variant) -> bool:
        """False if the caller has since loaded another optimizer state, or written to a weight through `.data`."""
        holder: Any = self._holder
        if holder is None or holder.variant is not variant or holder.lazy_state is not self.optimizer.state:
            return False
        return bool(self._behind) or _checksums_of(holder.training) == self._checksums

    def _write_weights(self) -> None:
        """A tensor that the caller has written to meanwhile keeps that value."""
        holder, behind = self._holder, self._behind
        if holder is None or not behind:
            return
        values, were_guarded = self._from_device(holder, "read_weights"), holder.guarded.hold()
        for name, value in values.items():
            if behind[name].hold():
                holder.training.tensors[name].copy_(value)
        self._behind, self._checksums = {}, _checksums_of(holder.training)
        if were_guarded:
            holder.guarded.marks = holder.guarded.read()

    def _release(self) -> None:
        holder = self._holder
        if holder is not None:
            for name, own in self._from_device(holder, "release_optimizer").items():
                holder.lazy_state.state[holder.training.tensors[name]] = dict(own)
            self._forget(holder)

    def _from_device(self, holder: _Holder, method: str) -> Any:
        try:
            return holder.owner.ask(method)
        except HalError as error:
            error.notes.append("what the steps had left on the device is lost: load a checkpoint")
            self._forget(holder)
            raise

    def _forget(self, holder: _Holder) -> None:
        optimizer: Any = self.optimizer
        if optimizer.state is holder.lazy_state:
            optimizer.state = holder.lazy_state.state
        self._holder, self._behind = None, {}


def _checksums_of(training: Training) -> list[int]:
    return [checksum(tensor) for tensor in training.tensors.values() if is_dense(tensor)]


class BackendDispatcher(Dispatcher):
    """Each call is a step."""

    always_takes_turns = True

    def __init__(self, selection: Selection, source: BackendSource, resident: BackendResident) -> None:
        super().__init__(selection, source, backend_step_job)
        self.resident = resident

    def change(self, action: Callable[[Variants], T]) -> T:
        """Whatever is compiled, refreshed or saved starts from the caller's model and optimizer."""

        def after_sync(variants: Variants) -> T:
            self.resident.take_over()
            self.resident.sync()
            return action(variants)

        return super().change(after_sync)

    def update(self, **how: bool) -> None:
        """An executable that does not give its optimizer's state back cannot be replaced, even at `refresh()`."""
        if how.get("recapture") and not all(map(keeps_state, self.variants.table.variants.values())):
            message = "a training step keeps its program at refresh(), since the optimizer's state may lie in it"
            warning = HalWarning(message, code="fixed-mode", help="it has the new weights; compile again for more")
            self.change(lambda variants: variants.notify([warning]))
            how = {"new_weights": True}
        super().update(**how)

    def _run(self, table: Table, args: Sequence[Any], kwargs: Mapping[str, Any]) -> Any:
        source, given = table.source, self._bind(table, args, kwargs)
        assert isinstance(source, BackendSource)
        self._refuse_lost_gradients(source, given)
        call, variant = self._find(table, given)
        with without_autocast():
            results = self.resident.step(source, variant, list(map(plain, call.tensors)))
        return self._finish(table, call, variant, results)

    def _refuse_lost_gradients(self, source: BackendSource, call: Call) -> None:
        """The backend's step starts from no gradient and keeps its own, so refuse what would be lost."""
        for place, tensor in enumerate(call.tensors):
            if tensor.requires_grad:
                name = call.spec.tensor_names()[place]
                message = f"the input {name} requires a gradient, which a step of this backend cannot give"
                raise self._refusal(message, "pass tensor.detach(); or move what computes it into the model")
        groups = groups_of(self.resident.optimizer)
        for name, tensor in source.training.tensors.items():
            if id(tensor) in groups and tensor.grad is not None and tensor.grad.any():
                message = f"{name} has a .grad from before the step, which a step of this backend cannot include"
                raise self._refusal(message, "call optimizer.step() to apply it, and then optimizer.zero_grad()")

    def _refusal(self, message: str, help: str) -> InputError:
        return InputError(message, code="not-supported", help=help, backend=self._backend.name, stage="inputs")
