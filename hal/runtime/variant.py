"""A job, compiled for one signature or one size bucket."""

from __future__ import annotations

import contextlib
import copy
import functools
import time
import weakref
from typing import Any, Callable, Hashable, NoReturn, Sequence

from torch import Tensor

from hal.contract.executable import Executable
from hal.contract.request import Request
from hal.errors import CompileError, ExecutionError, HalError, PluginError, UnavailableError, VerificationError
from hal.frontend.calls import Call, Signature
from hal.frontend.guards import Reads
from hal.frontend.isolation import private_rng
from hal.frontend.results import ResultSpec
from hal.frontend.source import Source
from hal.registry.calls import Plugin
from hal.report import Report
from hal.runtime.buffer import Buffer, Owner
from hal.runtime.residency import for_backend
from hal.sizes.buckets import Bucket, Fitted
from hal.sizes.plan import SizePlan, describe_sizes
from hal.threads import on_threads

_DRAIN_SECONDS = 10


class Retired(Exception):
    """The variant left its table after the call had looked it up, so the call must look again."""


class Variant:
    """An executable, with an example of the calls that it takes and the spec of its results.

    Calls go through `lease`, which only the variant and the running calls refer to. So Python's reference count
    says when the last call has left a retired variant, and there is no counter for Ctrl-C to leave wrong.
    """

    reads = Reads(None)
    """The model's attributes that its eager run read, which the guards must watch."""
    uses_rng = False
    reads_weights_in_place = False
    """Whether each run reads the caller's own tensors, so that the guards need not watch their values."""
    layout: Any = None
    """See `Job.layout`."""
    plan: SizePlan | None = None
    padding_checked = True
    last_used = 0

    def __init__(
        self,
        plugin: Plugin,
        executable: Executable,
        request: Request,
        make_request: Callable[[Source], Request],
        call: Call,
        results: ResultSpec,
        bucket: Bucket | None,
    ) -> None:
        """`make_request` makes `request` again, from any later reading of the model."""
        config, device = request.config, request.device
        assert device is not None
        self.executable, self.make_request = executable, make_request
        self.call, self.results, self.bucket = call, results, bucket
        self.report = Report(device.backend, device.name, request.route, config.precision, quantize=config.quantize)
        self.companions: dict[Hashable, Variant | None] = {}
        """See `Job.companions`."""
        self._plugin, self._config = plugin, config

        compiled = for_backend(request, plugin.backend)
        self._donated, self._resident_results = compiled.carried, request.resident_results
        self._buffer_inputs = (*(index for index, _ in request.carried), *request.resident_inputs)
        self._handle_results = {*(result for _, result in compiled.carried), *compiled.resident_results}
        self._result_count = len(compiled.result_dtypes)

        run: Any = executable.run
        if bucket is not None and (bucket.padded or bucket.rows):
            run = Fitted(bucket, request, run)
        if config.threads and (config.fallback or not plugin.backend.own_threads):
            run = functools.partial(on_threads, config.threads, run)
        if device.status == "compile-only" and not config.target:
            run = functools.partial(_compile_only, device.name)
        self._run = run
        self._open(Owner(plugin, executable))

    @property
    def key(self) -> Signature | Bucket:
        """What a table lists it under."""
        return self.bucket if self.bucket and self.plan and self.plan.mode != "static" else self.call.signature

    def set_plan(self, plan: SizePlan | None) -> None:
        """Record the size plan that it was compiled for, and report that plan's sizes."""
        if plan is not None:
            self.plan, self.reads = plan, self.reads.merged(plan.reads)
            is_reported = (self._config.dynamic or self.key is self.bucket) and not self.call.spec.entry
            self.report.dynamic = describe_sizes(plan) if is_reported else {}

    def run(self, inputs: Sequence[Any], miscount: type[HalError] = PluginError) -> list[Any]:
        """Flat inputs to flat results. Those that are resident or donated are buffers, and the others tensors.

        A wrong number of results raises `miscount`.
        """
        if not (self._buffer_inputs or self._resident_results):
            return self._call_executable(inputs, miscount)
        owner, arguments = self.owner(), list(inputs)
        for index in self._buffer_inputs:
            arguments[index] = inputs[index].to(owner)
        try:
            results = self._call_executable(arguments, miscount)
        except Retired:
            raise
        except BaseException:
            self._recover([inputs[index] for index, _ in self._donated])
            raise
        for index, result in self._donated:
            inputs[index].handle = results[result]
            results[result] = inputs[index]
        for result in self._resident_results:
            results[result] = Buffer(results[result], owner if result in self._handle_results else None)
        return results[: len(self.results.names)]  # Without any copies of resident inputs; see `for_backend`.

    def run_example(self, inputs: Sequence[Tensor]) -> Sequence[Tensor]:
        """Tensors to tensors, for verification: it keeps no state, and draws none of the caller's random numbers."""
        arguments = [Buffer(tensor) if index in self._buffer_inputs else tensor for index, tensor in enumerate(inputs)]
        with private_rng(enabled=self.uses_rng):
            results = self.run(arguments, VerificationError)
        return [result.read() if isinstance(result, Buffer) else result for result in results]

    def owner(self) -> Owner:
        """While the result lives, the executable stays open."""
        try:
            owner: Owner = self.lease.owner
        except AttributeError:  # The lease of a retired variant has none.
            raise Retired from None
        return owner

    def shares_buffers_with(self, other: Variant) -> bool:
        """Whether a buffer passes between the two without a copy."""
        with self._plugin.translating("run", ExecutionError):
            ours, theirs = self.executable, other.executable
            return ours.takes_handles_of(theirs) and theirs.takes_handles_of(ours)

    def retire(self) -> None:
        """Take no more calls. The executable closes once no call is running and no buffer needs it."""
        self.lease: Any = _retired

    def refreshed(self, source: Source) -> Variant | None:
        """Retire it, and give the executable new weights once no call is running. None if it cannot take them."""
        if self.lease is _retired:
            return None
        for key, companion in list(self.companions.items()):
            self.companions[key] = companion and companion.refreshed(source)
            if companion and not self.companions[key]:
                del self.companions[key]
        owner, lease = self.owner(), weakref.ref(self.lease)
        self.retire()
        deadline = time.monotonic() + _DRAIN_SECONDS  # The call may be this thread's own, beneath a signal handler.
        while lease() is not None and time.monotonic() < deadline:
            time.sleep(0.001)
        request = self.request(source)
        with self._plugin.translating("refresh", ExecutionError):
            if lease() is not None or not self.executable.refresh(request):
                return None
        successor = copy.copy(self)
        successor._open(owner)
        successor.padding_checked = not self._config.buckets or self.key is self.bucket
        return successor

    def request(self, source: Source) -> Request:
        """The request that the backend compiled, with the source's weights."""
        return for_backend(self.make_request(source), self._plugin.backend)

    def ir(self, source: Source, stage: str) -> str | None:
        """The program's text at one of the backend's stages."""
        with self._plugin.translating("emit", CompileError):
            return self.executable.ir(self.request(source), stage)

    def failure(self, error: BaseException) -> HalError:
        """What the executable raised, as one of hal's errors."""
        return self._plugin.translate(error, ExecutionError, "run")

    def _open(self, owner: Owner) -> None:
        self.lease = functools.partial(self._run)
        vars(self.lease)["owner"] = owner

    def _call_executable(self, arguments: Sequence[Any], miscount: type[HalError]) -> list[Any]:
        try:
            results = self.lease(arguments)
        except Retired:
            raise
        except (Exception, SystemExit) as error:
            raise self.failure(error)  # noqa: B904 - it has its cause
        if not isinstance(results, (list, tuple)) or not all(
            isinstance(result, Tensor) or index in self._handle_results for index, result in enumerate(results)
        ):
            raise self._breach(PluginError, f"Executable.run returned {results!r:.100}, not a list or tuple of tensors")
        if len(results) != self._result_count:
            problem = f"the compiled model gives {len(results)} tensors, but eager gives {self._result_count}"
            raise self._breach(miscount, problem)
        return list(results)

    def _recover(self, donated: Sequence[Buffer]) -> None:
        """After a failed run, the donated buffers get their old values back if the executable still has them."""
        handles = None
        with contextlib.suppress(Exception):  # The run's own error matters more.
            handles = self.executable.recover([buffer.handle for buffer in donated])
        for index, buffer in enumerate(donated):
            if handles is None:
                buffer.lose()
            else:
                buffer.handle = handles[index]

    def _breach(self, kind: type[HalError], problem: str) -> HalError:
        help = f"report this to the authors of {self._plugin.origin}"
        return kind(problem, help=help, backend=self.report.backend, stage="run")


def _retired(inputs: Any) -> NoReturn:
    raise Retired


def _compile_only(device: str, inputs: Any) -> NoReturn:
    help = "compile for a device that `hal devices` shows as ready"
    raise UnavailableError(f"the device {device!r} can only compile", code="compile-only", help=help)
