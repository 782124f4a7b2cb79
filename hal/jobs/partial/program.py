"""The call path of a model that runs in parts: its own Python code, with compiled graphs between the breaks."""

from __future__ import annotations

import warnings
import weakref
from contextlib import suppress
from dataclasses import replace
from typing import Any, Hashable, Mapping, NamedTuple, Sequence

import numpy
import torch
from torch import Tensor, nn

from hal._torch.eager import tree_flatten
from hal._torch.tracing import OLDEST_FOR_GRAPHS
from hal.config.schema import Config
from hal.deadline import Deadline
from hal.errors import ConfigError, ExecutionError, HalError, HalWarning, InputError, closed_error, summarize
from hal.frontend.calls import Binder
from hal.frontend.context import Context
from hal.frontend.locking import compile_lock
from hal.frontend.modes import evaluating
from hal.frontend.source import eval_mode_warning, is_lazy
from hal.frontend.survey import Survey
from hal.frontend.tensors import spec_of
from hal.jobs.forward.lost_gradients import gradient_sources
from hal.jobs.partial.copies import Copies, as_compiled, eagerly, lacks_gradients, run_copies
from hal.jobs.partial.parts import Parts, Trace
from hal.jobs.partial.refusals import explained
from hal.jobs.partial.reporting import PYTHON, measure, unmeasured
from hal.jobs.partial.runner import Compiler
from hal.jobs.partial.verifying import leaves, same
from hal.report import Report
from hal.threads import on_threads

_MAX_REMEMBERED = 1024
_NEEDS_GRADIENTS = "the call needs gradients"


class Plan(NamedTuple):
    """How calls of one signature run."""

    signature: Any
    reason: str
    """Why they are not compiled whole."""
    needs_gradients: bool
    in_parts: bool
    trainable: Sequence[Tensor] = ()
    """The tensors outside its parameters that the model can reach, and that require a gradient."""


class PartialProgram:
    """It runs the caller's model itself, since state and changes that lie in Python must be followed both ways.

    Each signature, and each new way through the model's branches, is verified and counted on copies.
    """

    def __init__(self, model: nn.Module, config: Config, report: Report, compile: Compiler, timeout: float) -> None:
        self._timeout = timeout
        self.model = model
        self.config = config
        self.report = self._blank = report
        self._closed = False
        self._plans: dict[Hashable, Plan] = {}
        self._reports: dict[Hashable, Report] = {}
        self._warnings: dict[str, HalWarning] = {}
        self._parts = Parts(compile)
        self._binder = Binder(model)
        weakref.finalize(self, self._parts.release)

    def find(self, args: Sequence[Any], kwargs: Mapping[str, Any]) -> Plan | None:
        """The plan for a call like this, if one was prepared."""
        if not self._plans:
            return None
        plan = self._plans.get(_signature(self._binder, args, kwargs))
        if plan is None and not self.config.recompile:
            raise InputError(
                f"the inputs do not match the compiled signature: {self.report.inputs}",
                code="signature",
                help="pass inputs like the examples, or set recompile=True",
                stage="inputs",
            )
        return plan

    def prepare(self, args: Sequence[Any], kwargs: Mapping[str, Any], refusal: HalError) -> Plan:
        """Compile the parts for a call like this. If eager refuses it too, raise."""
        with compile_lock(), Deadline(self._timeout, self._blank.backend):
            self.check_open()
            signature = _signature(self._binder, args, kwargs)
            copies, lazy = run_copies(self.model, args, kwargs, signature[1], refusal), is_lazy(self.model)
            if _differs_in_training(copies):
                self._notify(eval_mode_warning())
            if len(self._reports) > _MAX_REMEMBERED:
                self._plans, self._reports = {}, {}
            in_parts = torch.__version__ >= OLDEST_FOR_GRAPHS and not (lazy or copies.misleads_dynamo)
            plan = Plan(signature, explained(refusal), copies.needs_gradients, in_parts, Survey(self.model).trainable())
            plan = self._measure(copies, plan)
            if not lazy:  # Its first call gives it shapes, and then it may compile whole.
                self._plans[plan.signature] = plan
            return plan

    def call(self, args: Sequence[Any], kwargs: Mapping[str, Any], plan: Plan) -> Any:
        """Run a call. It holds `compile_lock()`, as it patches the model, and so would a tracer in another thread."""
        with compile_lock():
            self.check_open()
            inputs = [value for value in tree_flatten((args, kwargs))[0] if isinstance(value, Tensor)]
            if not plan.needs_gradients and gradient_sources(self.model, [*inputs, *plan.trainable]):
                return self.call_with_gradients(args, kwargs)
            try:
                return on_threads(self.config.threads, self._run, args, kwargs, plan)
            except RuntimeError as error:
                if plan.needs_gradients or not lacks_gradients(error):
                    raise
                plan = self._with_gradients(args, kwargs, plan, error)
            return on_threads(self.config.threads, self._run, args, kwargs, plan)

    def call_with_gradients(self, args: Sequence[Any], kwargs: Mapping[str, Any]) -> Any:
        """Run the whole call in PyTorch, since autograd has to record it."""
        with compile_lock():
            self.check_open()
            self._publish(
                self._nothing_compiled(Plan(_signature(self._binder, args, kwargs), _NEEDS_GRADIENTS, True, False))
            )
            help = "to train it compiled, set gradients=True; for inference, call model.eval() or use torch.no_grad()"
            self._notify(HalWarning(f"{_NEEDS_GRADIENTS}, so it runs in PyTorch", code="fallback", help=help))
            return on_threads(self.config.threads, self.call_in_pytorch, args, kwargs)

    def call_in_pytorch(self, args: Sequence[Any], kwargs: Mapping[str, Any]) -> Any:
        """Also for a thread that is compiling, where Dynamo would trace hal's own patches without end."""
        with evaluating(self.model):
            return self.model(*args, **kwargs)

    def ir(self, stage: str) -> str:
        """The parts of the latest call, with the separator that `--split-input-file` of MLIR's tools reads."""
        with compile_lock():
            self.check_open()
            models = [part.runner.compiled for part in self._parts.trace.compiled if part.runner]
            if not models:
                raise ConfigError(
                    f"there is no {stage} to show, since no part of the model was compiled",
                    code="unknown-stage",
                    notes=self.report.fallback_reasons,
                    help="change the model so that it exports",
                    stage="emit",
                )
            return "// -----\n".join(model.ir(stage) for model in models if model is not None)

    def update(self, recapture: bool = False, new_weights: bool = False) -> None:
        """Take in changes that neither Dynamo nor the parts can see."""
        with compile_lock():
            if recapture:
                self._parts.release()
                self._plans, self._reports = {}, {}
            for model in self._parts.models() if new_weights else ():
                model.load_state_dict({}, strict=False)

    def close(self) -> None:
        """Release the device, once a running call has ended."""
        with compile_lock():
            self._closed = True
            for model in self._parts.models():
                model.close()
            self._parts.release()

    def check_open(self) -> None:
        """Raise if it was closed."""
        if self._closed:
            raise closed_error()

    def _run(self, args: Sequence[Any], kwargs: Mapping[str, Any], plan: Plan) -> Any:
        trace = Trace(plan.signature, compiling=Deadline(self._timeout, self._blank.backend))
        with as_compiled(self.model, plan.signature[1]), torch.set_grad_enabled(plan.needs_gradients):
            result = self._parts.run(self.model, args, kwargs, trace) if plan.in_parts else self.model(*args, **kwargs)
        if trace.path not in self._reports:
            with trace.compiling:
                self._measure_branch(args, kwargs, plan)
            # If the call has changed the state that it branched on, the copies took another branch.
            alike = self._reports.get(trace.outline) or unmeasured(trace, self._nothing_compiled(plan))
            self._reports.setdefault(trace.path, alike)
        self._publish(self._reports[trace.path])
        return result

    def _with_gradients(self, args: Sequence[Any], kwargs: Mapping[str, Any], plan: Plan, error: Exception) -> Plan:
        """For a branch that turns out to take gradients. Raises unless the call can begin again."""
        plan = self._plans[plan.signature] = plan._replace(needs_gradients=True)
        with Deadline(self._timeout, self._blank.backend), suppress(Exception):
            copies = Copies(self.model, args, kwargs, plan.signature[1])
            if copies.needs_gradients and copies.fails_cleanly():
                return plan
        raise ExecutionError(
            f"the model takes gradients on a new branch, and the call may have changed its state: {summarize(error)}",
            help="later calls have gradients on; to have them from the start, give an example that takes this branch",
            stage="run",
        ) from error

    def _measure(self, copies: Copies, plan: Plan) -> Plan:
        trace, report = Trace(plan.signature, counted=True), self._nothing_compiled(plan)
        try:
            report = measure(copies, self._parts, trace, self.config, report) if plan.in_parts else report
        except (HalError, Warning):
            raise
        except Exception as error:  # Eager runs it, so the fault is Dynamo's.
            trace, plan = Trace(plan.signature), plan._replace(in_parts=False)
            report.fallback_reasons.append(f"Dynamo cannot run the model: {summarize(error)}")
        self._reports[trace.path] = self._reports[trace.outline] = report
        self._publish(report)
        return plan

    def _measure_branch(self, args: Sequence[Any], kwargs: Mapping[str, Any], plan: Plan) -> None:
        try:
            copies = Copies(self.model, args, kwargs, plan.signature[1])
        except Exception:  # The call has used up an argument, such as an iterator.
            return
        self._measure(copies, plan)

    def _nothing_compiled(self, plan: Plan) -> Report:
        return replace(
            self._blank,
            precision=self.config.precision,
            inputs=dict(plan.signature[0]),
            reason="nothing could be compiled",
            fallback_ops=[PYTHON],
            fallback_reasons=[plan.reason],
            compiled_share=0.0,
            arithmetic_share=0.0,
        )

    def _publish(self, report: Report) -> None:
        self._warnings.update({warning.message: warning for warning in report.warnings})
        report.compilations, report.warnings = self._parts.compilations, list(self._warnings.values())
        self.report = report

    def _notify(self, warning: HalWarning) -> None:
        if warning.message not in self._warnings:
            self._warnings[warning.message] = warning
            warnings.warn(warning, stacklevel=2)


def _differs_in_training(copies: Copies) -> bool:
    if not getattr(copies.model, "training", False):
        return False
    try:
        return not same(copies.run(eagerly, in_eval=False), copies.expected)
    except Exception:
        return True


def _signature(binder: Binder, args: Sequence[Any], kwargs: Mapping[str, Any]) -> tuple[Hashable, Context]:
    """Looser than a variant's signature, so that any call has one. Dynamo tells the rest apart."""
    given = binder.named(args, kwargs)
    parameters = binder.signature.parameters
    names = [name for name in parameters if name in given and given[name] is not parameters[name].default]
    names += sorted(given.keys() - parameters.keys())
    found = [pair for name in names for pair in leaves(given[name], name)]
    return tuple((path, _describe(leaf)) for path, leaf in found), binder.context(args, kwargs)


def _describe(value: Any) -> str:
    if isinstance(value, Tensor):
        if value.is_nested:
            return "a nested tensor"
        return spec_of(value) + f", {value.layout}" * (value.layout != torch.strided)
    if isinstance(value, numpy.ndarray):
        return f"an array of {value.dtype}{list(value.shape)}"
    return repr(value) if value is None or isinstance(value, bool) else f"a {type(value).__name__}"
