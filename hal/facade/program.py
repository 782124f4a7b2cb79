"""All variants of one compiled model: picking one, compiling one, and keeping them current."""

from __future__ import annotations

import itertools
import logging
import threading
import warnings
from contextlib import contextmanager, nullcontext
from typing import Any, Iterable, Iterator, Mapping, Sequence

from torch import nn

from hal.config.schema import first_of
from hal.contract.records import Finding
from hal.contract.stages import timed
from hal.errors import ExecutionError, HalError, HalWarning, InputError
from hal.facade.concurrency import Gate, compiling, refuse_after_fork
from hal.facade.reports import Report
from hal.facade.routes import compile_variant, routes_of
from hal.facade.snapshot import Snapshot
from hal.facade.target import Target
from hal.facade.training import DEFAULT_LEARNING_RATE, training_of
from hal.facade.trial import Trial
from hal.facade.variant import Variant
from hal.model.calls import Binder, Call
from hal.model.changes import blueprint
from hal.model.examples import example_arguments
from hal.model.flat import python_state_error
from hal.model.isolation import isolated
from hal.model.probe import differs_in_training
from hal.model.shadow import Slot, slots

log = logging.getLogger("hal")


class Program:
    """Locks are taken in this order: the turn, the process's compile lock, the gate."""

    def __init__(self, model: nn.Module, target: Target) -> None:
        self.model = model
        self.target = target
        self.backend = target.plugin.backend
        device = target.device.name if target.device else ""
        self.report = Report(self.backend.name, device, reason="it compiles at the first call")
        self._binder = Binder(model)
        self.signature = self._binder.signature
        self._variants: dict[Any, Variant] = {}
        self._first: tuple[Any, dict[str, str]] | None = None
        self._state: dict[str, Slot] = {}
        self._mutating = False
        self._warnings: dict[str, HalWarning] = {}
        self._clock = itertools.count(1)
        self._gate = Gate()
        self._turn = threading.RLock()
        self._closed = False
        self._optimizer = target.config.optimizer
        with isolated():
            self._take(self._read())

    def start(self) -> None:
        """Validate the config; then compile the examples, or at least see that the device is there."""
        with self._working():
            self._heed(self.findings())
            if self.target.config.inputs is None:
                self.target.assert_available(self.bare_request)
                routes_of(self.target, self.bare_request)
                self.report.warnings = list(self._warnings.values())
            else:
                self._compile(*self.examples())

    def findings(self) -> list[Finding]:
        """What there is to say about the config and the model, before any input is known."""
        found = self.target.validate(self.bare_request)
        if self.target.config.training and self.target.config.optimizer is None:
            message = f"no optimizer was given, so training uses SGD with a learning rate of {DEFAULT_LEARNING_RATE}"
            found.append(HalWarning(message, code="default-optimizer", help="pass optimizer=..."))
        return found

    def __call__(self, args: Sequence[Any], kwargs: Mapping[str, Any]) -> Any:
        """Run the variant for these arguments, compiling it first if need be."""
        refuse_after_fork(self.backend)
        current = False
        while True:
            together = self.backend.thread_safe and not self._state and self._optimizer is None
            with nullcontext() if together else self._turn, self._gate:
                if together and self._state:  # Another thread has just found that the model has state.
                    continue
                if current or not self._snapshot.watch.changed():
                    call = self._bind(args, kwargs)
                    variant = self._variants.get(call.signature)
                    if variant is not None:
                        variant.last_used = next(self._clock)
                        result = variant(call, self._state)
                        if self._snapshot.training is not None:
                            self._snapshot.watch.accept()
                        return result
            with self._working():
                if self._snapshot.watch.changed():
                    self._reread()
                if self._bind(args, kwargs).signature not in self._variants:
                    self._compile(args, kwargs)
            current = True

    def refresh(self) -> None:
        """Read the weights again."""
        with self._working():
            self._reread()

    def close(self) -> None:
        """Release every variant."""
        refuse_after_fork(self.backend)
        with self._gate.alone():
            self._closed = True
            self._drop(self._variants)
            self._snapshot.shared.clear()

    def ir(self, stage: str) -> str | None:
        """The text of the variant that was used last."""
        with self._working():
            if not self._variants:
                raise InputError("nothing is compiled yet", help="give the config inputs, or call the model")
            return max(self._variants.values(), key=lambda variant: variant.last_used).ir(stage)

    def examples(self) -> tuple[list[Any], dict[str, Any]]:
        """The config's inputs as arguments."""
        batching = self.target.plugin.batching(self.bare_request)
        return example_arguments(self.target.config.inputs, self.model, batching.factor if batching else 1)

    def try_in_eager(self, args: Sequence[Any], kwargs: Mapping[str, Any]) -> tuple[Call, Trial]:
        """Probe a call. What it turns out to mutate changes how every call is bound, so then probe again."""
        batching = self.target.plugin.batching(self.bare_request)
        while True:
            call = self._bind(args, kwargs)
            trial = Trial(self.target, self._snapshot, call, batching)
            written = trial.probe.written if self._snapshot.training is None else []  # Training updates buffers itself.
            if not written and (self._mutating or not trial.probe.outcome.mutated):
                return call, trial
            if written and self._state.keys() >= set(written):
                raise python_state_error([f"{name} (through a global that names the model)" for name in written])
            with self._gate.alone():
                self._drop(self._variants)
                self._mutating = True
                self._state = {n: slot for n, slot in slots(self.model).items() if n in {*self._state, *written}}
                self._take(self._read())

    def warnings_from(self, trial: Trial) -> list[HalWarning]:
        """What the eager run gives cause to warn of."""
        found = list(trial.probe.warnings)
        first_inference = self._first is None and self._snapshot.training is None
        training = first_inference and any(module.training for module in self.model.modules())
        if training and differs_in_training(self.model, trial.form, trial.examples, trial.probe):
            message = "the model is in training mode, and behaves differently there; it is compiled as in eval()"
            found.append(HalWarning(message, code="eval-mode", help="call model.eval() first"))
        return found

    @contextmanager
    def _working(self) -> Iterator[None]:
        refuse_after_fork(self.backend)
        try:
            with self._turn, compiling(self.backend), isolated():
                if self._closed:
                    raise ExecutionError("the model was closed", code="closed", help="compile it again", stage="run")
                yield
        except HalError as error:
            error.backend = error.backend or self.backend.name
            raise

    def _bind(self, args: Sequence[Any], kwargs: Mapping[str, Any]) -> Call:
        try:
            return self._binder.bind(args, kwargs, self._state, self._mutating)
        except HalError as error:
            error.backend, error.stage = self.backend.name, "inputs"
            raise

    def _compile(self, args: Sequence[Any], kwargs: Mapping[str, Any]) -> None:
        snapshot = self._snapshot
        if (
            snapshot.watch.moved()
            or blueprint(self.model, self._state, self.target.config.training) != snapshot.blueprint
        ):
            self._reread()
        self._admit(self._bind(args, kwargs))
        with timed() as times:
            call, trial = self.try_in_eager(args, kwargs)
            request = trial.request()
            self._heed([*self.warnings_from(trial), *self.target.validate(request)])
            variant, report = compile_variant(trial, request, self.target.assert_available(request))
        report.inputs, report.times = call.describe(), times
        report.warnings, report.compilations = list(self._warnings.values()), self.report.compilations + 1
        with self._gate.alone():
            variant.last_used = next(self._clock)
            self._variants[call.signature] = variant
            by_age = sorted(self._variants, key=lambda signature: self._variants[signature].last_used)
            self._drop(self._variants if self._closed else by_age[: -self.target.config.max_variants])
            self._first = self._first or (call.signature, report.inputs)
            self.report = report

    def _admit(self, call: Call) -> None:
        """Log a new signature, or refuse it."""
        if self._first is None or self._first[0] == call.signature:
            return
        known, given = self._first[1], call.describe()
        changes = [
            f"{name} is {given.get(name, 'absent')}, but was {known.get(name, 'absent')} when compiled"
            for name in {**known, **given}
            if known.get(name) != given.get(name)
        ]
        difference = "; ".join(changes[:4]) or "the containers differ, or a repeated tensor does"
        if not self.target.config.recompile:
            raise InputError(
                f"the inputs do not match the compiled signature: {difference}",
                code="signature",
                help="pass inputs like the examples, or set recompile=True",
                stage="inputs",
            )
        log.info("recompiling, for a new input signature: %s", difference)

    def _reread(self) -> None:
        """Take a new snapshot. Variants keep their code if only the weights' values have changed."""
        with self._gate.alone():
            every = slots(self.model)
            self._state = {name: every[name] for name in self._state if name in every}
            snapshot = self._read()
            stale = dict(self._variants)
            try:
                if snapshot.blueprint == self._snapshot.blueprint:
                    for signature, variant in self._variants.items():
                        if variant.refresh(snapshot):
                            del stale[signature]
            finally:
                self._drop(stale)
                self._take(snapshot)
                self._binder = Binder(self.model)

    def _read(self) -> Snapshot:
        training = training_of(self.model, self._optimizer) if self.target.config.training else None
        self._optimizer = training and training.optimizer
        return Snapshot(self.model, self.target.precision, self._state, training)

    def _take(self, snapshot: Snapshot) -> None:
        self._snapshot = snapshot
        self.bare_request = self.target.request(snapshot.for_backend(), training=snapshot.training)

    def _drop(self, signatures: Iterable[Any]) -> None:
        for signature in list(signatures):
            self._variants.pop(signature).close()

    def _heed(self, findings: Sequence[Finding]) -> None:
        """Give each warning once, and raise the errors as one."""
        for finding in findings:
            if isinstance(finding, HalWarning) and finding.message not in self._warnings:
                self._warnings[finding.message] = finding
                warnings.warn(finding, stacklevel=2)
        errors = [finding for finding in findings if isinstance(finding, HalError)]
        if errors:
            raise first_of(errors)
