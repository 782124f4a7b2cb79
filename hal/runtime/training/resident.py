"""Taking a step, with the parameters and the optimizer's state carried on the device."""

from __future__ import annotations

import threading
from contextlib import contextmanager
from typing import TYPE_CHECKING, Any, Iterator, Sequence

import torch
from torch import Tensor, nn
from torch.optim import Optimizer

from hal.compiler.variant import Retired
from hal.model.isolation import is_isolated
from hal.model.optimizers import groups_of
from hal.runtime.training.held import Held
from hal.runtime.training.moments import DeviceMoments
from hal.runtime.training.weights import DeviceWeights
from hal.stages import uninterrupted
from hal.torch_internals import mark_stepped

if TYPE_CHECKING:
    from hal.compiler.training.step import StepVariant


class Resident:
    """Owns the handles of one compiled model's steps, whichever of its programs takes them."""

    def __init__(self, model: nn.Module, optimizer: Optimizer, syncs_weights: bool) -> None:
        self.optimizer = optimizer
        self._model, self._is_lazy = model, not syncs_weights
        self._lock = threading.RLock()
        self._weights, self._moments = DeviceWeights(), DeviceMoments(optimizer, self.sync)
        self._hooks: list[Any] = []

    def step(self, variant: StepVariant, primals: Sequence[Tensor]) -> list[Tensor]:
        """The model's results. A step that fails changes nothing."""
        with self._whole():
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
            mark_stepped(self.optimizer)
            if not self._is_lazy:
                self._weights.write_back()
            elif not self._hooks:
                self._hooks = [
                    module.register_state_dict_pre_hook(_Hook(self, module)) for module in self._model.modules()
                ]
            return results

    def sync_weights(self, keeps_hooks: bool = False) -> None:
        """Write those on the device into the model's parameters."""
        with self._whole():
            self._weights.write_back()
            while self._hooks and not keeps_hooks:
                self._hooks.pop().remove()

    def sync(self) -> None:
        """Bring the optimizer's state back too, and free the device's memory."""
        with self._whole():
            self.sync_weights()
            self._weights.clear()
            self._moments.restore()

    @contextmanager
    def _whole(self) -> Iterator[None]:
        with self._lock, uninterrupted(), torch.inference_mode(False), torch.no_grad():
            yield


class _Hook:
    """Syncs before a module's `state_dict`, and as the module is copied. The copy gets one that does nothing."""

    def __init__(self, resident: Resident | None = None, module: nn.Module | None = None) -> None:
        self._resident, self._module = resident, module

    def __call__(self, *arguments: Any) -> None:
        if self._resident is not None:
            self._resident.sync_weights(keeps_hooks=True)  # Their table is being read.

    def __reduce__(self) -> Any:
        self()
        return _Hook, ()

    def __deepcopy__(self, memo: dict[int, Any]) -> _Hook:
        if self._module is not None and not is_isolated():
            self()
            for parameter in self._module.parameters(recurse=False):  # They are copied before the module's hooks are.
                memo.get(id(parameter), parameter).data.copy_(parameter)
        return _Hook()
