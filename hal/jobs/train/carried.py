"""Taking a step that the core has compiled, with the parameters and the optimizer's state carried as handles."""

from __future__ import annotations

from typing import TYPE_CHECKING, Any, Sequence

from torch import Tensor, nn
from torch.optim import Optimizer

from hal.jobs.train.held import Held
from hal.jobs.train.moments import DeviceMoments
from hal.jobs.train.optimizers import groups_of
from hal.jobs.train.resident import Resident
from hal.jobs.train.weights import DeviceWeights
from hal.runtime.variant import Retired

if TYPE_CHECKING:
    from hal.jobs.train.step import StepVariant


class CarriedResident(Resident):
    """Owns the handles of one compiled model's steps, whichever of its programs takes them."""

    def __init__(self, model: nn.Module, optimizer: Optimizer, syncs_weights: bool) -> None:
        super().__init__(model, optimizer, syncs_weights)
        self._weights, self._moments = DeviceWeights(), DeviceMoments(optimizer, self.sync)

    def step(self, variant: StepVariant, primals: Sequence[Tensor]) -> list[Tensor]:
        """The model's results. A step that fails changes nothing."""
        self.take_over()
        with self._atomic():
            step, ownership, groups = variant.step, variant.hold(), groups_of(self.optimizer)
            read = set(step.read)

            def upload(tensor: Tensor) -> Held:
                return Held(variant.put(tensor), variant, ownership)

            def keep(handles: Sequence[Any], are_new: bool) -> None:
                for (place, name), handle in zip(step.carried, handles):
                    held = Held(handle, variant, ownership)
                    if name:
                        moments[place].held[name] = held
                    else:
                        self._weights.keep(primals[place], held, place in read, are_new and place in moments)

            moments = {
                place: self._moments.of(primals[place], rule, groups[id(primals[place])], upload)
                for place, rule in step.trained.items()
            }
            rows = [each.rule.settings(groups[id(each.parameter)], each.steps) for each in moments.values()]
            handles = [
                moments[place].held[name].to(variant)
                if name
                else self._weights.handle(primals[place], variant, place in read)
                for place, name in step.carried
            ]
            try:
                results, handles = variant.advance(primals, [draw() for draw in variant.draw], rows, handles)
            except Retired:
                raise
            except BaseException:
                if (recovered := variant.recover(handles)) is not None:
                    keep(recovered, False)
                else:
                    self._moments.lose(self._weights.are_ahead)
                    self._weights.clear()
                raise
            keep(handles, True)
            for each in moments.values():
                each.steps += 1
            self._after_step()
            return results

    def _write_weights(self) -> None:
        self._weights.write_back()

    def _release(self) -> None:
        self._weights.clear()
        self._moments.restore()
