"""The call path of a model with graph breaks: its own Python code, with compiled graphs between the breaks."""

from __future__ import annotations

import warnings
import weakref
from contextlib import suppress
from dataclasses import replace
from typing import Any, Hashable, Mapping, NamedTuple, Sequence

import numpy
import torch
from torch import Tensor, nn

from hal._torch.tracing import OLDEST_FOR_GRAPHS
from hal.config.schema import Config
from hal.deadline import Deadline
from hal.errors import ConfigError, ExecutionError, HalError, HalWarning, InputError, closed_error, summarize
from hal.frontend.calls import Binder
from hal.frontend.context import Context
from hal.frontend.locking import compile_lock_for
from hal.frontend.shadow import evaluating
from hal.frontend.source import eval_mode_warning, is_lazy
from hal.frontend.survey import Survey
from hal.frontend.tensors import find_leaves, spec_of
from hal.jobs.forward.lost_gradients import gradient_sources
from hal.jobs.partial.copies import Copies, as_compiled, lacks_gradients, run_copies
from hal.jobs.partial.parts import MAX_REMEMBERED, Parts, Trace
from hal.jobs.partial.refusals import explained
from hal.jobs.partial.runner import Compiler
from hal.jobs.partial.verifying import PYTHON, leaves, same, unverified_report, verified_report
from hal.report import Report
from hal.threads import on_threads

_NEEDS_GRADIENTS = "the call needs gradients"


class Signature(NamedTuple):
    """Looser than a full graph's signature, so that any call has one. Dynamo's guards check the rest."""

    inputs: tuple[tuple[str, str], ...]
    context: Context


class Plan(NamedTuple):
    """How calls of one signature run."""

    signature: Signature
    reason: str
    """Why there is no full graph."""
    needs_gradients: bool
    under_dynamo: bool
    """If not, the entire call runs in PyTorch."""
    trainable: Sequence[Tensor] = ()
    """The tensors, other than parameters, that the model can reach and that require a gradient."""


class PartialProgram:
    """Runs the caller's model itself, not a copy: forward and the caller must see each other's Python state.

    Each signature, and each new path through the model's branches, is verified on copies.
    """

    def __init__(self, model: nn.Module, config: Config, report: Report, compile: Compiler, timeout: float) -> None:
        self._timeout = timeout
        self.model = model
        self.config = config
        self.report = self._blank = report
        self._closed = False
        self._plans: dict[Hashable, Plan] = {}
        self._reports: dict[Hashable, Report] = {}
        """By a `Trace`'s path, and by its outline."""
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
        """Compile the parts for a call like this, whose full graph hal has refused. Raises if eager refuses it too."""
        with compile_lock_for(self.model), self._deadline():
            self.check_open()
            signature = _signature(self._binder, args, kwargs)
            copies, lazy = run_copies(self.model, args, kwargs, signature.context, refusal), is_lazy(self.model)
            if _differs_in_training(copies):
                self._notify(eval_mode_warning())
            if len(self._reports) > MAX_REMEMBERED:
                self._plans, self._reports = {}, {}
            under_dynamo = torch.__version__ >= OLDEST_FOR_GRAPHS and not (lazy or copies.misleads_dynamo)
            trainable = Survey(self.model).gradient_leaves()
            plan = Plan(signature, explained(refusal), copies.needs_gradients, under_dynamo, trainable)
            plan = self._verify(copies, plan)
            if not lazy:  # A lazy model gets its shapes in this call, and may have a full graph afterwards.
                self._plans[plan.signature] = plan
            return plan

    def call(self, args: Sequence[Any], kwargs: Mapping[str, Any], plan: Plan) -> Any:
        """Run a call, with the compile lock.

        A lock for this model alone is not enough. Forward may write to any global, and a compilation that can reach
        that global undoes every write during its own eager runs. Forward may also call any other compiled model.
        """
        with compile_lock_for(self.model):
            self.check_open()
            tensors = [*find_leaves((args, kwargs)), *plan.trainable]
            if not plan.needs_gradients and gradient_sources(self.model, tensors):
                return self.call_with_gradients(args, kwargs)
            try:
                return on_threads(self.config.threads, self._run, args, kwargs, plan)
            except RuntimeError as error:
                if plan.needs_gradients or not lacks_gradients(error):
                    raise
                plan = self._with_gradients(args, kwargs, plan, error)
            return on_threads(self.config.threads, self._run, args, kwargs, plan)

    def call_with_gradients(self, args: Sequence[Any], kwargs: Mapping[str, Any]) -> Any:
        """Run the entire call in PyTorch, since autograd has to record it."""
        help = "to train it compiled, set gradients=True; for inference, call model.eval() or use torch.no_grad()"
        with compile_lock_for(self.model):
            warning = HalWarning(f"{_NEEDS_GRADIENTS}, so it runs in PyTorch", code="fallback", help=help)
            self.report_uncompiled(_signature(self._binder, args, kwargs).inputs, _NEEDS_GRADIENTS, warning)
            return on_threads(self.config.threads, self.call_in_pytorch, args, kwargs)

    def report_uncompiled(self, inputs: Any, reason: str, warning: HalWarning) -> None:
        """Report, and warn once, that a call with these inputs runs wholly in PyTorch."""
        with compile_lock_for(self.model):
            self.check_open()
            self._notify(warning)
            self._publish(self._nothing_compiled(inputs, reason))

    def call_in_pytorch(self, args: Sequence[Any], kwargs: Mapping[str, Any]) -> Any:
        """Run without Dynamo. A thread that is compiling must: Dynamo would trace hal's own patches without end."""
        with evaluating(self.model):
            return self.model(*args, **kwargs)

    def ir(self, stage: str) -> str:
        """The IR of the latest call's parts, with the separator that `--split-input-file` of MLIR's tools reads."""
        with compile_lock_for(self.model):
            self.check_open()
            models = self._parts.models(self._parts.trace.compiled)
            if not models:
                raise ConfigError(
                    f"there is no {stage} to show, since no part of the model was compiled",
                    code="unknown-stage",
                    notes=self.report.fallback_reasons,
                    help="change the model so that it exports",
                    stage="emit",
                )
            return "// -----\n".join(model.ir(stage) for model in models)

    def update(self, recapture: bool = False, new_weights: bool = False) -> None:
        """Apply changes to the model that neither Dynamo's guards nor the parts' can see."""
        with compile_lock_for(self.model):
            if recapture:
                self._parts.release()
                self._plans, self._reports = {}, {}
            for model in self._parts.models() if new_weights else ():
                model.load_state_dict({}, strict=False)

    def close(self) -> None:
        """Release the device, once a running call has ended."""
        with compile_lock_for(self.model):
            self._closed = True
            for model in self._parts.models():
                model.close()
            self._parts.release()

    def check_open(self) -> None:
        """Raise if the program was closed."""
        if self._closed:
            raise closed_error()

    def _deadline(self) -> Deadline:
        return Deadline(self._timeout, self._blank.backend)

    def _run(self, args: Sequence[Any], kwargs: Mapping[str, Any], plan: Plan) -> Any:
        model, trace = self.model, Trace(plan.signature, deadline=self._deadline())
        with as_compiled(model, plan.signature.context), torch.set_grad_enabled(plan.needs_gradients):
            result = self._parts.run(model, args, kwargs, trace) if plan.under_dynamo else model(*args, **kwargs)
        if trace.path not in self._reports:
            with trace.deadline:
                try:
                    copies = Copies(model, args, kwargs, plan.signature.context)
                except Exception:  # The call has used up an argument, such as an iterator.
                    pass
                else:
                    self._verify(copies, plan)
            # If the call has changed the state that it branched on, the copies took another branch.
            blank = self._nothing_compiled(plan.signature.inputs, plan.reason)
            self._reports.setdefault(trace.path, self._reports.get(trace.outline) or unverified_report(trace, blank))
        self._publish(self._reports[trace.path])
        return result

    def _with_gradients(self, args: Sequence[Any], kwargs: Mapping[str, Any], plan: Plan, error: Exception) -> Plan:
        """The new plan, after a branch has turned out to take gradients. Raises unless the call can start over."""
        plan = self._plans[plan.signature] = plan._replace(needs_gradients=True)
        with self._deadline(), suppress(Exception):
            copies = Copies(self.model, args, kwargs, plan.signature.context)
            if copies.needs_gradients and copies.fails_cleanly():
                return plan
        raise ExecutionError(
            f"the model takes gradients on a new branch, and the call may have changed its state: {summarize(error)}",
            help="later calls have gradients on; to have them from the start, give an example that takes this branch",
            stage="run",
        ) from error

    def _verify(self, copies: Copies, plan: Plan) -> Plan:
        """Verify the path that the copies take, and remember its report. Returns a new plan if Dynamo fails."""
        trace, report = (
            Trace(plan.signature, counts_work=True),
            self._nothing_compiled(plan.signature.inputs, plan.reason),
        )
        try:
            report = verified_report(copies, self._parts, trace, self.config, report) if plan.under_dynamo else report
        except (HalError, Warning):
            raise
        except Exception as error:  # Eager runs the model, so the fault is Dynamo's.
            trace, plan = Trace(plan.signature), plan._replace(under_dynamo=False)
            report.fallback_reasons.append(f"Dynamo cannot run the model: {summarize(error)}")
        self._reports[trace.path] = self._reports[trace.outline] = report
        self._publish(report)
        return plan

    def _nothing_compiled(self, inputs: Any, reason: str) -> Report:
        return replace(
            self._blank,
            precision=self.config.precision,
            inputs=dict(inputs),
            reason="nothing could be compiled",
            fallback_ops=[PYTHON],
            fallback_reasons=[reason],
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
        return not same(copies.run(in_eval=False), copies.expected)
    except Exception:
        return True


def _signature(binder: Binder, args: Sequence[Any], kwargs: Mapping[str, Any]) -> Signature:
    given = binder.named(args, kwargs)
    parameters = binder.signature.parameters
    names = [name for name in parameters if name in given and given[name] is not parameters[name].default]
    names += sorted(given.keys() - parameters.keys())
    found = [pair for name in names for pair in leaves(given[name], name)]
    return Signature(tuple((path, _describe(leaf)) for path, leaf in found), binder.context(args, kwargs))


def _describe(value: Any) -> str:
    if isinstance(value, Tensor):
        if value.is_nested:
            return "a nested tensor"
        return spec_of(value) + f", {value.layout}" * (value.layout != torch.strided)
    if isinstance(value, numpy.ndarray):
        return f"an array of {value.dtype}{list(value.shape)}"
    return repr(value) if value is None or isinstance(value, bool) else f"a {type(value).__name__}"
