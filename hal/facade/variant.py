"""A model compiled for one input signature."""

from __future__ import annotations

import functools
import logging
import weakref
from dataclasses import replace
from typing import TYPE_CHECKING, Any, Callable, Mapping, Sequence

from torch import Tensor

from hal.contract.executable import Executable
from hal.contract.records import Device
from hal.contract.request import Request
from hal.errors import (
    ArtifactError,
    CompileError,
    ExecutionError,
    HalError,
    PluginError,
    UnavailableError,
    VerificationError,
)
from hal.facade.reports import Report
from hal.facade.snapshot import Snapshot
from hal.facade.target import Target
from hal.facade.trial import make_request
from hal.model.calls import Call, plain, refuse_overlap, refuse_views
from hal.model.layout import Layout, conclude
from hal.model.shadow import Slot
from hal.registry.calls import Plugin

if TYPE_CHECKING:
    from hal.graph import Graph

log = logging.getLogger("hal")


class Variant:
    """An executable, and how its flat results become the model's own."""

    def __init__(
        self, target: Target, layout: Layout, executable: Executable, request: Request, device: Device
    ) -> None:
        self.executable = executable
        self.layout = layout
        self.last_used = 0
        self.in_place = False
        """Whether the last call's results were on the devices where eager has them."""
        self.report = Report(device.backend, device.name, request.route, target.config.precision)
        self._target = target
        self._plugin = target.plugin
        self._outcome = layout.outcome
        self._device = device
        self._graph = _kept_small(request._captured)
        self.close = weakref.finalize(self, _close, self._plugin, executable)
        self.close.atexit = False

    def __call__(self, call: Call, state: Mapping[str, Slot], lengths: Sequence[int]) -> Any:
        """Run a call, apply its side effects, and return what the model would."""
        outcome = self._outcome
        if outcome.mutated:
            refuse_overlap(call, outcome.mutated)
        if outcome.reads_storage:
            refuse_views(call)
        results = self.run([plain(tensor) for tensor in call.tensors])
        if len(results) != len(outcome.names):
            raise self._miscount(results, PluginError)
        self.in_place = tuple(result.device for result in results) == outcome.devices
        moved = [result.to(device) for result, device in zip(results, outcome.devices)]
        return conclude(self.layout, call, moved, state, lengths)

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
            raise self.failure(error)  # noqa: B904 - it has its cause
        if not isinstance(results, (list, tuple)) or not all(isinstance(r, Tensor) for r in results):
            raise PluginError(
                f"Executable.run returned {results!r:.100}, not a list or tuple of tensors",
                help=f"report this to the authors of {self._plugin.origin}",
                backend=self._device.backend,
                stage="run",
            )
        return results

    def failure(self, error: BaseException) -> HalError:
        """What the executable raised, as one of hal's errors."""
        return self._plugin.translate(error, ExecutionError, "run")

    def run_to_verify(self, inputs: Sequence[Tensor]) -> Sequence[Tensor]:
        """As `run`, but a wrong number of results is a failed verification."""
        results = self.run(inputs)
        if len(results) != len(self._outcome.names):
            raise self._miscount(results, VerificationError)
        return results

    def request(self, snapshot: Snapshot) -> Request:
        """The request that this was compiled for, with the snapshot's weights."""
        return replace(make_request(self._target, snapshot, self.layout, self._graph), route=self.report.route)

    def refresh(self, snapshot: Snapshot) -> bool:
        """Give the executable new weights; False if it cannot take them."""
        request = self.request(snapshot)
        with self._plugin.translating("refresh", ExecutionError):
            return self.executable.refresh(request)

    def ir(self, snapshot: Snapshot, name: str) -> str | None:
        """The program's text at a stage."""
        with self._plugin.translating("emit", CompileError):
            return self.executable.ir(self.request(snapshot), name)

    def _miscount(self, results: Sequence[Tensor], kind: type[HalError]) -> HalError:
        return kind(
            f"the compiled model gives {len(results)} tensors, but eager gives {len(self._outcome.names)}",
            help=f"report this to the authors of {self._plugin.origin}",
            backend=self._device.backend,
            stage="run",
        )


def _kept_small(graph: Graph | None) -> Callable[[], Graph] | None:
    """A way to get the graph back. As text it takes a fraction of the memory."""
    if graph is None:
        return None
    from hal.graph.serializing import restore

    try:
        return functools.partial(restore, graph.stored.text, graph.stored.constants)
    except ArtifactError:
        return None


def _close(plugin: Plugin, executable: Executable) -> None:
    try:
        executable.close()
    except Exception as error:  # Closing often follows another error, which this must not hide.
        log.warning("%s", plugin.translate(error, ExecutionError, "close"))
