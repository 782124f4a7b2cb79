"""A model compiled for one input signature."""

from __future__ import annotations

import logging
import weakref
from dataclasses import replace
from typing import Any, Mapping, Sequence

import torch
from torch import Tensor

from hal.contract.executable import Executable
from hal.contract.records import Device
from hal.errors import (
    CompileError,
    ExecutionError,
    HalError,
    PluginError,
    UnavailableError,
    VerificationError,
)
from hal.facade.snapshot import Snapshot
from hal.facade.trial import Trial, make_request
from hal.model.calls import Call, plain, refuse_overlap, refuse_views
from hal.model.shadow import Slot
from hal.model.tree import Builder
from hal.registry.calls import Plugin

log = logging.getLogger("hal")


class Variant:
    """An executable, and how its flat results become the model's own."""

    def __init__(self, trial: Trial, executable: Executable, route: str | None, device: Device) -> None:
        self.executable = executable
        self.last_used = 0
        self._target = trial.target
        self._plugin = trial.target.plugin
        self._form = trial.form
        self._outcome = trial.probe.outcome
        self._inputs = trial.inputs
        self._loss = trial.loss
        self._route = route
        self._device = device
        self.close = weakref.finalize(self, _close, self._plugin, executable)
        self.close.atexit = False

    def __call__(self, call: Call, state: Mapping[str, Slot]) -> Any:
        """Run a call, apply its side effects, and return what the model would."""
        outcome, tensors = self._outcome, call.tensors
        if outcome.mutated:
            refuse_overlap(call, outcome.mutated)
        if outcome.reads_storage:
            refuse_views(call)
        results = self.run([plain(tensor) for tensor in tensors])
        if len(results) != len(outcome.names):
            raise self._miscount(results, PluginError)
        results = [r if r.device == device else r.to(device) for r, device in zip(results, outcome.devices)]
        if outcome.mutated:
            with torch.no_grad():
                for index, result in zip(outcome.mutated, results[len(outcome.picked) :]):
                    _write(tensors[index], result)
        pool = tensors + results
        builder = Builder([pool[source] for source in outcome.sources], call.containers)
        value = builder.build(outcome.structure.result)
        for number, node in outcome.structure.edits:
            builder.fill(call.containers[number], node)
        for slot, tensor in zip(state.values(), builder.tensors):
            if tensor is not slot.tensor:
                slot.holder[slot.key] = tensor.clone()
        return value

    def run(self, inputs: Sequence[Tensor]) -> Sequence[Tensor]:
        """Run the executable on flat tensors."""
        if self._device.status == "compile-only":
            raise UnavailableError(
                f"the device {self._device.name!r} can only compile",
                code="compile-only",
                help="compile for a device that `hal devices` shows as ready",
                backend=self._device.backend,
                stage="run",
            )
        try:
            results = self.executable.run(inputs)
        except (Exception, SystemExit) as error:
            raise self._plugin.translate(error, ExecutionError, "run")  # noqa: B904 - translate() sets the cause
        if not isinstance(results, (list, tuple)) or not all(isinstance(r, Tensor) for r in results):
            raise PluginError(
                f"Executable.run returned {results!r:.100}, not a list or tuple of tensors",
                help=f"report this to the authors of {self._plugin.origin}",
                backend=self._device.backend,
                stage="run",
            )
        return results

    def run_to_verify(self, inputs: Sequence[Tensor]) -> Sequence[Tensor]:
        """As `run`, but a wrong number of results is a failed verification."""
        results = self.run(inputs)
        if len(results) != len(self._outcome.names):
            raise self._miscount(results, VerificationError)
        return results

    def refresh(self, snapshot: Snapshot) -> bool:
        """Give the executable new weights; False if it cannot take them."""
        request = make_request(self._target, snapshot, self._form, self._outcome, self._inputs, self._loss)
        with self._plugin.translating("refresh", ExecutionError):
            return self.executable.refresh(replace(request, route=self._route))

    def ir(self, name: str) -> str | None:
        """The program's text at a stage."""
        with self._plugin.translating("emit", CompileError):
            return self.executable.ir(name)

    def _miscount(self, results: Sequence[Tensor], kind: type[HalError]) -> HalError:
        return kind(
            f"the compiled model gives {len(results)} tensors, but eager gives {len(self._outcome.names)}",
            help=f"report this to the authors of {self._plugin.origin}",
            backend=self._device.backend,
            stage="run",
        )


def _write(tensor: Tensor, value: Tensor) -> None:
    if tensor.shape != value.shape:
        tensor.resize_(value.shape)
    tensor.copy_(value)


def _close(plugin: Plugin, executable: Executable) -> None:
    try:
        executable.close()
    except Exception as error:  # Closing often follows another error, which this must not hide.
        log.warning("%s", plugin.translate(error, ExecutionError, "close"))
