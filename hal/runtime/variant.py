"""A model compiled for one signature, or for one bucket of a plan."""

from __future__ import annotations

import contextlib
import copy
import functools
import logging
import os
import sys
import time
import weakref
from dataclasses import replace
from typing import TYPE_CHECKING, Any, Callable, Mapping, NoReturn, Sequence

from torch import Tensor

from hal.compiler.reference import Reference
from hal.compiler.selection import Selection
from hal.contract.executable import Executable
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
from hal.frontend.calls import Call, Signature
from hal.frontend.guards import Reads
from hal.frontend.isolation import private_rng
from hal.frontend.results import ResultSpec
from hal.frontend.shadow import same_memory
from hal.frontend.source import Source
from hal.registry.calls import Plugin
from hal.report import Report
from hal.sizes.buckets import Bucket, Fitted
from hal.sizes.describing import describe_sizes
from hal.sizes.plan import SizePlan
from hal.threads import on_threads

if TYPE_CHECKING:
    from hal.graph import Graph

log = logging.getLogger("hal")

_DRAIN_SECONDS = 10


class Retired(Exception):
    """The variant left its table after the call had looked it up, so the call must look again."""


class Variant:
    """An executable, with an example of the calls that it takes and the spec of its results.

    Calls go through `lease`, which only the variant and the calls that are running refer to. So Python's own count
    of references says when the last call has left a retired variant: there is no counter for Ctrl-C to leave wrong.
    """

    def __init__(
        self,
        selection: Selection,
        call: Call,
        results: ResultSpec,
        executable: Executable,
        request: Request,
        bucket: Bucket | None = None,
        reference: Reference | None = None,
    ) -> None:
        """A variant that is restored from an artifact has no `reference`, as eager has not run."""
        assert selection.device is not None
        self.call = call
        self.results = results
        self.executable = executable
        self.bucket = bucket
        self.plan: SizePlan | None = None
        self.report = Report(selection.device.backend, selection.device.name, request.route, selection.config.precision)
        self.report.quantize = selection.config.quantize
        self.reads = reference.run.reads if reference else Reads(None)
        self.draws = reference.run.uses_rng if reference else False
        """Whether its calls draw random numbers."""
        self._expected = reference.outlines if reference else ()
        """Eager's results for the example, without their values."""
        is_own = reference is not None and same_memory(request.model, reference.source.model)
        self.reads_weights_in_place = executable.reads_weights_in_place and is_own
        """Whether it reads the caller's own tensors in each call."""
        self.padding_checked = True
        self.last_used = 0
        self._selection = selection
        self._graph = _kept_small(request._captured)
        is_fitted = bucket is not None and (bucket.padded or bucket.rows)
        self._run = Fitted(bucket, request, executable.run) if bucket and is_fitted else executable.run
        config = selection.config
        if config.threads and (config.fallback or not selection.plugin.backend.own_threads):
            self._run = functools.partial(on_threads, config.threads, self._run)
        self._lease(_Ownership(selection.plugin, executable))

    @property
    def key(self) -> Signature | Bucket:
        """What a table lists it under."""
        return self.bucket if self.bucket and self.plan and self.plan.mode != "static" else self.call.signature

    def set_plan(self, plan: SizePlan | None) -> None:
        """Record the plan that it was compiled on, and report that plan's sizes."""
        if plan is not None:
            self.plan, self.reads = plan, self.reads.merged(plan.reads)
            is_told = self._selection.config.dynamic or self.key is self.bucket
            self.report.dynamic = describe_sizes(plan) if is_told and not self.call.spec.entry else {}

    def _lease(self, ownership: _Ownership) -> None:
        device = self._selection.device
        can_run = self._selection.config.target or (device and device.status != "compile-only")
        run: Any = (self._run,) if can_run else (_compile_only, self.report.device)
        self.lease: Any = functools.partial(*run)
        vars(self.lease)["ownership"] = ownership

    def retire(self) -> None:
        """Take no more calls. The executable closes as soon as none is running."""
        self.lease = _retired

    def refreshed(self, source: Source) -> Variant | None:
        """Retire it, and give the executable new weights once no call is running. None if it cannot take them."""
        lease = self.lease
        if lease is _retired:
            return None
        ownership, lease = lease.ownership, weakref.ref(lease)
        self.retire()
        deadline = time.monotonic() + _DRAIN_SECONDS  # The call may be this thread's own, beneath a signal handler.
        while lease() is not None and time.monotonic() < deadline:
            time.sleep(0.001)
        request = self.request(source)
        with self._selection.plugin.translating("refresh", ExecutionError):
            if lease() is not None or not self.executable.refresh(request):
                return None
        successor = copy.copy(self)
        successor._lease(ownership)
        successor.padding_checked = not self._selection.config.buckets or self.key is self.bucket
        return successor

    def run(self, inputs: Sequence[Any], miscount: type[HalError] = PluginError) -> list[Any]:
        """Flat inputs to flat results, with handles in the carried places."""
        try:
            results = self.lease(inputs)
        except Retired:
            raise
        except (Exception, SystemExit) as error:
            raise self.failure(error)  # noqa: B904 - it has its cause
        handles = {result for _, result in self.results.carried}
        if not isinstance(results, (list, tuple)) or not all(
            isinstance(result, Tensor) or index in handles for index, result in enumerate(results)
        ):
            raise self._breach(PluginError, f"Executable.run returned {results!r:.100}, not a list or tuple of tensors")
        if len(results) != len(self.results.names):
            count = len(self.results.names)
            raise self._breach(miscount, f"the compiled model gives {len(results)} tensors, but eager gives {count}")
        return list(results)

    def run_example(self, inputs: Sequence[Tensor]) -> Sequence[Tensor]:
        """For hal's own ends, inside `isolated`: it leaves no state behind, and draws none of the caller's numbers."""
        arguments = list(inputs)
        for index, _ in self.results.carried:
            arguments[index] = self.put(inputs[index])
        with private_rng(enabled=self.draws):
            results = self.run(arguments, VerificationError)
        for _, index in self.results.carried:
            results[index] = self.get(results[index])
        return results

    def put(self, tensor: Tensor) -> Any:
        """See `Executable.put`."""
        try:
            return self.executable.put(tensor)
        except Exception as error:
            raise self.failure(error)  # noqa: B904 - it has its cause

    def get(self, handle: Any) -> Tensor:
        """See `Executable.get`."""
        try:
            tensor = self.executable.get(handle)
        except Exception as error:
            raise self.failure(error)  # noqa: B904 - it has its cause
        if not isinstance(tensor, Tensor):
            raise self._breach(PluginError, f"Executable.get returned {tensor!r:.100}, not a tensor")
        return tensor

    def peek(self, handle: Any) -> Tensor | None:
        """See `Executable.peek`."""
        try:
            return self.executable.peek(handle)
        except Exception as error:
            raise self.failure(error)  # noqa: B904 - it has its cause

    def recover(self, handles: Sequence[Any]) -> Sequence[Any] | None:
        """See `Executable.recover`."""
        with contextlib.suppress(Exception):  # The run's own error matters more.
            return self.executable.recover(handles)
        return None

    def takes_handles_of(self, other: Variant) -> bool:
        """See `Executable.takes_handles_of`."""
        with self._selection.plugin.translating("run", ExecutionError):
            return self.executable.takes_handles_of(other.executable)

    @property
    def keeps_training_state(self) -> bool:
        """Whether its steps leave the weights and the optimizer's state on the device, to be asked for."""
        return type(self.executable).release_optimizer is not Executable.release_optimizer

    def read_weights(self) -> Mapping[str, Tensor]:
        """See `Executable.read_weights`."""
        with self._selection.plugin.translating("run", ExecutionError):
            return self.executable.read_weights()

    def release_optimizer(self) -> Mapping[str, Mapping[str, Any]]:
        """See `Executable.release_optimizer`."""
        with self._selection.plugin.translating("run", ExecutionError):
            return self.executable.release_optimizer()

    def hold(self) -> object:
        """While the result lives, the executable stays open, so that its handles can be read."""
        if (lease := self.lease) is _retired:
            raise Retired
        return lease.ownership

    def failure(self, error: BaseException) -> HalError:
        """What the executable raised, as one of hal's errors. See `Plugin.translate`."""
        return self._selection.plugin.translate(error, ExecutionError, "run")

    def request(self, source: Source) -> Request:
        """The request that this was compiled for, with the source's weights."""
        request = self._selection.request(source, self.call, self.results, self._graph, self._expected, self.bucket)
        return replace(request, route=self.report.route)

    def ir(self, source: Source, name: str) -> str | None:
        """The program's text at a stage."""
        with self._selection.plugin.translating("emit", CompileError):
            return self.executable.ir(self.request(source), name)

    def _breach(self, kind: type[HalError], problem: str) -> HalError:
        help = f"report this to the authors of {self._selection.plugin.origin}"
        return kind(problem, help=help, backend=self.report.backend, stage="run")


class _Ownership:
    """The executable is closed when this goes."""

    def __init__(self, plugin: Plugin, executable: Executable) -> None:
        self._plugin, self._executable, self._process = plugin, executable, os.getpid()

    def __del__(self, is_finalizing: Callable[[], bool] = sys.is_finalizing) -> None:  # At exit, globals may be gone.
        try:
            # In a forked child, closing could release the device that the parent still uses.
            if not is_finalizing() and (self._process == os.getpid() or self._plugin.backend.fork_safe):
                self._executable.close()
        except Exception as error:  # Closing often follows another error, which this must not hide.
            log.warning("%s", self._plugin.translate(error, ExecutionError, "close"))


def _retired(inputs: Any) -> NoReturn:
    raise Retired


def _compile_only(device: str, inputs: Any) -> NoReturn:
    help = "compile for a device that `hal devices` shows as ready"
    raise UnavailableError(f"the device {device!r} can only compile", code="compile-only", help=help)


def _kept_small(graph: Graph | None) -> Callable[[], Graph] | None:
    """A function that rebuilds the graph from its text, which takes a fraction of the memory."""
    if graph is None:
        return None
    from hal.graph.stored.serializing import restore

    try:
        return functools.partial(restore, graph.stored.text, graph.stored.constants)
    except ArtifactError:
        return None
