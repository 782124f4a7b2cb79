"""For a device that cuts each batch into micro-batches, as an IPU does: eager references are cut the same way."""

from __future__ import annotations

from typing import NamedTuple, Sequence

from torch import Tensor

from hal.contract.records import Batching
from hal.errors import IncompatibleConfigError, InputError
from hal.frontend.calls import Call
from hal.frontend.eager import EagerRun
from hal.frontend.effects import Effect, names_of
from hal.frontend.source import Source, without_hook_effects
from hal.frontend.tensors import spec_of


class MicroBatches(NamedTuple):
    """With no `batching`, as for most backends, the one micro-batch is the whole batch."""

    batching: Batching | None

    @property
    def factor(self) -> int:
        """How many there are."""
        return self.batching.factor if self.batching else 1

    def split(self, inputs: Sequence[Tensor], call: Call) -> list[list[Tensor]]:
        """The flat inputs of each micro-batch. `call` has their names."""
        factor = self.factor
        if self.batching is None or factor == 1:
            return [list(inputs)]
        for name, tensor in zip(call.spec.tensor_names(), inputs):
            size = len(tensor) if tensor.dim() else 0
            if size == 0 or size % factor:
                raise InputError(
                    f"the batch of {name}={spec_of(tensor)} is not a multiple of the config's batch factor, {factor}",
                    code="batch-size",
                    notes=[self.batching.explanation] if self.batching.explanation else [],
                    help=f"use a batch of {(size // factor + 1) * factor}, or lower the factor",
                )
        return [[tensor.chunk(factor)[index] for tensor in inputs] for index in range(factor)]

    def join(self, results: Sequence[Sequence[Tensor]]) -> Sequence[Tensor]:
        """The flat results of a call, from those of each micro-batch."""
        return results[0] if self.batching is None else [self.batching.join(parts) for parts in zip(*results)]

    def refuse_writes(self, run: EagerRun, written: Sequence[str], call: Call, example: Call) -> None:
        """Raise if the run on `example`, one micro-batch of `call`, wrote to a tensor that the device cannot update."""
        for index in run.spec.mutated if self.batching else ():
            if self.join([[example.tensors[index]]] * self.factor)[0].shape != call.tensors[index].shape:
                raise _unfollowable(call.spec.tensor_names()[index], "unless every micro-batch's results come back")
        if written and self.factor > 1:
            raise _unfollowable(written[0], "when the batch is split")

    def effects_of(self, run: EagerRun, source: Source) -> tuple[Effect, ...]:
        """The run's effects; or raise, as a split batch runs forward more often than the caller calls it."""
        if self.factor == 1:
            return run.effects
        effects = without_hook_effects(source.model, run.effects)
        if names := names_of([write.effect.path for write in run.spec.writes if write.effect in effects]):
            raise _unfollowable(f"{', '.join(names):.200}", "when the batch is split")
        return effects


def _unfollowable(name: str, when: str) -> IncompatibleConfigError:
    message = f"forward writes to {name}, which cannot be followed {when}"
    return IncompatibleConfigError(message, help="return the new value instead of writing it")
