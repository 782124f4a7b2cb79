"""All variants of one compiled model: picking one, compiling one, and keeping them current."""

from __future__ import annotations

import itertools
import logging
import threading
import warnings
from contextlib import contextmanager, nullcontext, suppress
from typing import Any, Callable, Collection, Iterable, Iterator, Mapping, Sequence

from torch import nn

from hal.config.schema import first_of
from hal.contract.records import Finding
from hal.contract.stages import timed
from hal.errors import ArtifactError, ExecutionError, HalError, HalWarning, InputError
from hal.facade.concurrency import Gate, compiling, refuse_after_fork
from hal.facade.padding import Padding
from hal.facade.reports import Candidate, Report
from hal.facade.routes import compile_variant, routes_of
from hal.facade.shortcut import Shortcut, kind_of
from hal.facade.snapshot import Snapshot
from hal.facade.target import Target
from hal.facade.training import DEFAULT_LEARNING_RATE, training_of
from hal.facade.trial import Trial
from hal.facade.variant import Variant
from hal.model.calls import Binder, Call, copied_arguments
from hal.model.changes import blueprint
from hal.model.examples import example_arguments
from hal.model.flat import python_state_error
from hal.model.isolation import isolated
from hal.model.probe import differs_in_training
from hal.model.shadow import slots
from hal.store.layouts import signature_text
from hal.store.stored_model import saved_variant

log = logging.getLogger("hal")


class Program:
    """Locks are taken in this order: the turn, the process's compile lock, the gate."""

    def __init__(self, model: nn.Module, target: Target, state: Collection[str] = (), mutating: bool = False) -> None:
        """`state` and `mutating` are for a model whose side effects are known already."""
        self.model = model
        self.target = target
        self.backend = target.plugin.backend
        device = target.device.name if target.device else ""
        self.report = Report(self.backend.name, device, reason="it compiles at the first call")
        self.candidates: list[Candidate] = []
        self.state = {name: slot for name, slot in slots(model).items() if name in state}
        self.mutating = mutating
        self.optimizer = target.config.optimizer
        self._binder = Binder(model)
        self._padding = Padding(target.config.buckets, self._binder) if target.config.buckets else None
        self._variants: dict[Any, Variant] = {}
        """By signature; or, for one that was loaded and not yet called, by the signature's text."""
        self._shortcuts: dict[Any, Shortcut] = {}
        self._first: tuple[Any, dict[str, str]] | None = None
        self._first_arguments: tuple[Any, Any] | None = None
        self._warnings: dict[str, HalWarning] = {}
        self._clock = itertools.count(1)
        self._gate = Gate()
        self._turn = threading.RLock()
        self._closed = False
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
                self.prepare(*self.examples())

    def prepare(self, args: Sequence[Any], kwargs: Mapping[str, Any]) -> None:
        """Compile for a call without making it."""
        with self._working():
            self._provide(*self.padded(args, kwargs))

    def prepare_buckets(self) -> None:
        """Compile each bucket that no call has needed yet, from the first call's arguments."""
        with self._working():
            if self._padding is not None and self._first_arguments is not None:
                for sizes in self._padding.every_size():
                    self._provide(*self._padding.resized(*self._first_arguments, sizes), sizes)

    def findings(self) -> list[Finding]:
        """What there is to say about the config and the model, before any input is known."""
        found = [*self.target.validate(self.bare_request), *(self._padding.findings() if self._padding else ())]
        if self.target.config.training and self.target.config.optimizer is None:
            message = f"no optimizer was given, so training uses SGD with a learning rate of {DEFAULT_LEARNING_RATE}"
            found.append(HalWarning(message, code="default-optimizer", help="pass optimizer=..."))
        return found

    def __call__(self, args: Sequence[Any], kwargs: Mapping[str, Any]) -> Any:
        """Run the variant for these arguments, compiling it first if need be."""
        refuse_after_fork(self.backend)
        values = (*args, *kwargs.values())
        try:
            key = (*kwargs, *map(kind_of, values))
        except (AttributeError, RuntimeError):  # Not all are plain tensors.
            return self._call_in_full(args, kwargs, None)
        with self._gate:
            shortcut = self._shortcuts.get(key)
            if shortcut is not None and not self.snapshot.watch.changed():
                shortcut.variant.last_used = next(self._clock)
                return shortcut(values)
        return self._call_in_full(args, kwargs, key)

    def _call_in_full(self, args: Sequence[Any], kwargs: Mapping[str, Any], key: Any) -> Any:
        current = False
        lengths: Sequence[int] = ()
        if self._padding is not None:
            args, kwargs, lengths = self.padded(args, kwargs)
        while True:
            together = self.backend.thread_safe and not self.state and self.optimizer is None
            with nullcontext() if together else self._turn, self._gate:
                if together and self.state:  # Another thread has just found that the model has state.
                    continue
                if current or not self.snapshot.watch.changed():
                    call = self._bind(args, kwargs)
                    variant = self._variants.get(call.signature)
                    if variant is not None:
                        variant.last_used = next(self._clock)
                        result = variant(call, self.state, lengths)
                        if self.snapshot.training is not None:
                            self.snapshot.watch.accept()
                        elif together and key and not (lengths or self.mutating) and Shortcut.fits(variant, call):
                            self._shortcuts[key] = Shortcut(variant, call, self._binder.order(args, kwargs))
                        return result
            with self._working():
                self._provide(args, kwargs, lengths)
            current = True

    def padded(
        self, args: Sequence[Any], kwargs: Mapping[str, Any]
    ) -> tuple[Sequence[Any], Mapping[str, Any], Sequence[int]]:
        """The arguments as the config's buckets pad them, and their lengths before."""
        try:
            return self._padding.pad(args, kwargs) if self._padding else (args, kwargs, ())
        except HalError as error:
            error.backend, error.stage = self.backend.name, "inputs"
            raise

    def rehearsal(self) -> Callable[[], object]:
        """Runs the variant that was used last on its examples, with no side effect."""
        variant = self._latest()
        return lambda: variant.run(variant.layout.inputs)

    @contextmanager
    def still(self) -> Iterator[Mapping[Any, Variant]]:
        """The variants by signature, up to date with the model, while nothing compiles or changes state."""
        with self._working():
            if self.snapshot.watch.changed() or self.snapshot.watch.moved():
                self._reread()
            yield dict(self._variants)

    def adopt(self, signature: Any, variant: Variant) -> None:
        """Take a variant in, and drop the least recently used ones past the limit."""
        report = variant.report
        report.warnings, report.candidates = list(self._warnings.values()), self.candidates
        with self._gate.alone():
            variant.last_used = next(self._clock)
            self._variants[signature] = variant
            by_age = sorted(self._variants, key=lambda signature: self._variants[signature].last_used)
            self._drop(self._variants if self._closed else by_age[: -self.target.config.max_variants])
            self._first = self._first or (signature, report.inputs)
            self.report = report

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
            self.snapshot.shared.clear()

    def ir(self, stage: str) -> str | None:
        """The text of the variant that was used last."""
        with self._working():
            return self._latest().ir(self.snapshot, stage)

    def examples(self) -> tuple[list[Any], dict[str, Any]]:
        """The config's inputs as arguments."""
        batching = self.target.plugin.batching(self.bare_request)
        return example_arguments(self.target.config.inputs, self.model, batching.factor if batching else 1)

    def try_padded(self, args: Sequence[Any], kwargs: Mapping[str, Any], lengths: Sequence[int]) -> tuple[Call, Trial]:
        """Probe a padded call, and learn how to cut its results back."""
        call, trial = self._try_in_eager(args, kwargs)
        if self._padding is not None:
            saved = saved_variant(self.model, call)
            cuts = saved.layout.cuts if saved else self._padding.cuts(trial, args, kwargs, lengths)
            trial.layout = trial.layout._replace(cuts=cuts)
        return call, trial

    def _try_in_eager(self, args: Sequence[Any], kwargs: Mapping[str, Any]) -> tuple[Call, Trial]:
        """Probe a call. What it turns out to mutate changes how every call is bound, so then probe again."""
        batching = self.target.plugin.batching(self.bare_request)
        while True:
            call = self._bind(args, kwargs)
            trial = Trial(self.target, self.snapshot, call, batching)
            written = trial.probe.written if self.snapshot.training is None else []  # Training updates buffers itself.
            if not written and (self.mutating or not trial.probe.outcome.mutated):
                return call, trial
            if written and self.state.keys() >= set(written):
                raise python_state_error([f"{name} (through a global that names the model)" for name in written])
            with self._gate.alone():
                self._drop(self._variants)
                self.mutating = True
                self.state = {n: slot for n, slot in slots(self.model).items() if n in {*self.state, *written}}
                self._take(self._read())

    def warnings_from(self, trial: Trial) -> list[HalWarning]:
        """What the eager run gives cause to warn of."""
        found = list(trial.probe.warnings)
        first_inference = self._first is None and self.snapshot.training is None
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
            return self._binder.bind(args, kwargs, self.state, self.mutating)
        except HalError as error:
            error.backend, error.stage = self.backend.name, "inputs"
            raise

    def _latest(self) -> Variant:
        if not self._variants:
            raise InputError("nothing is compiled yet", help="give the config inputs, or call the model")
        return max(self._variants.values(), key=lambda variant: variant.last_used)

    def _provide(self, args: Sequence[Any], kwargs: Mapping[str, Any], lengths: Sequence[int]) -> None:
        """See that there is an up-to-date variant for these padded arguments."""
        if self.snapshot.watch.changed():
            self._reread()
        signature = self._bind(args, kwargs).signature
        if signature not in self._variants and any(isinstance(key, str) for key in self._variants):
            with suppress(ArtifactError, KeyError), self._gate.alone():
                self._variants[signature] = self._variants.pop(signature_text(signature))
        if signature not in self._variants:
            self._compile(args, kwargs, lengths)

    def _compile(self, args: Sequence[Any], kwargs: Mapping[str, Any], lengths: Sequence[int]) -> None:
        snapshot = self.snapshot
        if (
            snapshot.watch.moved()
            or blueprint(self.model, self.state, self.target.config.training) != snapshot.blueprint
        ):
            self._reread()
        call = self._bind(args, kwargs)
        saved = saved_variant(self.model, call)
        if saved is None:
            self._admit(call)
        with timed() as times:
            call, trial = self.try_padded(args, kwargs, lengths)
            request = trial.request()
            self._heed([*self.warnings_from(trial), *self.target.validate(request)])
            variant = compile_variant(trial, request, self.target.assert_available(request))
        report = variant.report
        report.inputs, report.times, report.compilations = call.describe(), times, self.report.compilations + 1
        first = self._first is None
        self.adopt(call.signature, variant)
        if first and self._padding is not None and saved is None:
            self._first_arguments = copied_arguments(args, kwargs)
            if not self.target.config.recompile:
                self.prepare_buckets()

    def _admit(self, call: Call) -> None:
        """Log a new signature, or refuse it. Another bucket of the first call is not new."""
        if self._first is None or self._first[0] == call.signature:
            return
        if self._padding is not None and self._first_arguments is not None:
            buckets = (self._padding.resized(*self._first_arguments, sizes) for sizes in self._padding.every_size())
            if any(self._bind(*arguments).signature == call.signature for arguments in buckets):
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
            self.state = {name: every[name] for name in self.state if name in every}
            snapshot = self._read()
            stale = dict(self._variants)
            try:
                if snapshot.blueprint == self.snapshot.blueprint:
                    for signature, variant in self._variants.items():
                        if variant.refresh(snapshot):
                            del stale[signature]
            finally:
                self._drop(stale)
                self._take(snapshot)
                self._binder = Binder(self.model)

    def _read(self) -> Snapshot:
        training = training_of(self.model, self.optimizer) if self.target.config.training else None
        self.optimizer = training and training.optimizer
        return Snapshot(self.model, self.target.precision, self.state, training)

    def _take(self, snapshot: Snapshot) -> None:
        self.snapshot = snapshot
        self.bare_request = self.target.request(snapshot.for_backend(), training=snapshot.training)

    def _drop(self, signatures: Iterable[Any]) -> None:
        self._shortcuts.clear()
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
