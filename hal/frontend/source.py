"""A source: a model as hal read it at one moment. This is the live kind, which has Python code to run."""

from __future__ import annotations

from dataclasses import replace
from functools import cached_property
from typing import TYPE_CHECKING, Collection

import torch
from torch import nn
from torch.optim import Optimizer

from hal._torch.eager import WRAPPED_MODULE
from hal.contract.records import Training
from hal.errors import OR_FALL_BACK, HalError, HalWarning, InputError, ModelLoadError
from hal.frontend.calls import Binder, Call
from hal.frontend.eager import EagerRun, carried_pairs, eager_failure, observed, run_once
from hal.frontend.effects import Effect, recorded_slots, without_recorded
from hal.frontend.encoders import follow_fast_path
from hal.frontend.finding_effects import find_effects
from hal.frontend.flat import FlatModule, in_precision
from hal.frontend.int8 import quantized
from hal.frontend.mapped import copy_mapped_weights
from hal.frontend.pools import made_for
from hal.frontend.repeatability import check_randomness
from hal.frontend.results import ResultSpec
from hal.frontend.shadow import in_eval, on_scratch, restore_attributes, shadow, slots
from hal.frontend.survey import Survey
from hal.frontend.tensors import agree
from hal.frontend.trials import Trial
from hal.frontend.watching import WeightWatch
from hal.frontend.writes import TypeMarks, WriteMarks

if TYPE_CHECKING:
    from hal.graph import Graph


class Source:
    """`state` names the tensors that forward changes, and `mutating` says whether it writes to any tensor.

    `effects` are the Python values that it writes to.
    """

    live = True
    """Whether it takes any signature, and not only those that were saved."""
    differentiated = False
    """Whether the core takes its gradients. With `training`, the backend does."""

    def __init__(
        self,
        model: nn.Module,
        training: Training | None = None,
        state: Collection[str] = (),
        mutating: bool = False,
        quantize: str | None = None,
        effects: tuple[Effect, ...] = (),
    ) -> None:
        self.model = model
        self.quantize = quantize
        self.training = training
        self.state = {name: slot for name, slot in slots(model).items() if name in state}
        self.mutating = mutating
        self.effects = effects
        self.binder = Binder(model, self.state, mutating, self.differentiated, effects)
        copy_mapped_weights(model)
        marks = TypeMarks if self.differentiated else WriteMarks if training else WeightWatch
        self.survey = Survey(model, self.state, effects, self.trains, marks, WeightWatch)
        self.shared, self._converted = made_for(model)
        """`Request.shared`, and the weights in each precision."""

    @property
    def trains(self) -> bool:
        """Whether it is compiled in the modes that it is in, and not as in `eval()`."""
        return self.differentiated or self.training is not None

    @property
    def optimizer(self) -> Optimizer | None:
        """If each call is a training step."""
        return self.training.optimizer if self.training else None

    def with_state(self, names: Collection[str]) -> Source:
        """The same model, once forward has turned out to write to its inputs or to these tensors."""
        return Source(self.model, self.training, {*self.state, *names}, True, self.quantize, self.effects)

    def with_effects(self, effects: tuple[Effect, ...]) -> Source:
        """The same model, once forward has turned out to write to these Python values."""
        return Source(self.model, self.training, self.state, self.mutating, self.quantize, effects)

    def inherit(self, earlier: Source) -> bool:
        """If no weight has changed since an earlier reading, go on using what was made from the weights."""
        then, now = earlier.survey.weights, self.survey.weights
        unchanged = (then.identities, then.marks) == (now.identities, now.marks)
        if unchanged:
            self.shared, self._converted = earlier.shared, earlier._converted
        return unchanged

    @cached_property
    def reference(self) -> nn.Module:
        """A shadow in the mode that it is compiled in, and quantized if it is to be."""
        model = shadow(self.model) if self.trains else in_eval(self.model)
        if self.quantize is None:
            return model
        kept, every = self._converted.setdefault(self.quantize, {}), slots(model)

        def convert(name: str, tensor: torch.Tensor) -> torch.Tensor:
            if name not in kept and name not in self.state:
                kept[name] = quantized(name, every[name])
            return kept.get(name, tensor)

        return shadow(model, convert)

    def converted(self, precision: torch.dtype | None, keep: bool = True) -> nn.Module:
        """A new shadow, with its floating-point tensors in `precision`. Those that are kept serve every variant."""
        kept = self._converted.setdefault(precision, {}) if keep and precision else {}

        def convert(name: str, tensor: torch.Tensor) -> torch.Tensor:
            return kept[name] if name in kept else kept.setdefault(name, in_precision(tensor.detach(), precision))

        return without_recorded(shadow(self.reference, convert), self.effects)

    def flat(self, model: nn.Module, call: Call, results: ResultSpec, precision: torch.dtype | None) -> FlatModule:
        """One of its shadows, as a pure function for the call's signature."""
        follow_fast_path(model, call.spec.context.ordinary_encoders)
        return FlatModule(model, call.spec, results, precision)

    def graph(self, call: Call) -> Graph | None:
        """The graph for the call's signature, if it is known without a capture."""
        return None

    def run_eager(self, call: Call) -> EagerRun:
        """Run a copy of the model on copies of the inputs. If eager rejects them, that is an `InputError`."""
        for name, slot in slots(self.model).items():
            if slot.tensor.is_meta:
                message = f"{name} is on the meta device, so the model cannot be run"
                raise ModelLoadError(message, help="load the weights; or, to check the config alone, give no inputs")
        try:
            run = self._run(self.reference, call)
        except HalError:
            raise
        except Exception as error:
            raise eager_failure(error, call) from error
        run.spec = run.spec._replace(carried=carried_pairs(run.spec, call, run.results))
        return run

    def mode_warnings(self, call: Call, evaluated: EagerRun) -> list[HalWarning]:
        """A warning if the model, in the mode that the caller left it in, does something other than in eval mode."""
        if self.trains or not self.model.training:
            return []
        try:
            run = self._run(self.model if self.quantize is None else self._in_own_modes(), call)
            same = not run.written and run.random == evaluated.random
            same = same and (run.random or agree(run.results, evaluated.results))
        except Exception:
            same = False
        return [] if same else [eval_mode_warning()]

    def _in_own_modes(self) -> nn.Module:
        model = shadow(self.reference)
        for module, own in zip(model.modules(), self.model.modules()):
            module.training = own.training
        return model

    def _run(self, model: nn.Module, call: Call) -> EagerRun:
        return observed(lambda watch: on_scratch(model, lambda scratch: self._run_on(model, scratch, call, watch)))

    def _run_on(self, model: nn.Module, scratch: nn.Module, call: Call, watch: bool) -> EagerRun:
        """Run `scratch` as the caller would run the model. If that has effects, run it again to record them."""
        restore_attributes(scratch)
        follow_fast_path(scratch, call.spec.context.ordinary_encoders, stays_fast=True)
        trial = Trial(scratch)
        try:
            run = run_once(model, scratch, call.with_effects(()), [trial.before, self.survey] if watch else [])
            trial.reads = run.reads
            run.drew_past_hal = trial.drew_past_hal()
            run.leave_out(recorded_slots(self.effects))
            # New state comes first. A backend that trains updates buffers in place by itself.
            if run.reassigned if self.training else run.written:
                return replace(run, effects=call.spec.effects)
            run.effects = find_effects(self.model, trial, run, call)
        finally:
            trial.undo()
        if run.effects:
            recorded = run_once(model, scratch, call.with_effects(run.effects), [])
            spec = recorded.spec._replace(reads_storage=run.spec.reads_storage)
            run = replace(run, module=recorded.module, spec=spec, results=recorded.results)
        check_randomness(run, call.tensors)
        return run


def refuse_exotic(call: Call) -> None:
    """Raise for tensors that have no dense values to pass."""
    for name, tensor in zip(call.spec.tensor_names(), call.tensors):
        if tensor.layout != torch.strided or tensor.is_quantized or tensor.is_meta:
            raise InputError(
                f"the input {name} is a sparse, quantized or meta tensor",
                help=f"pass a dense tensor with values, such as tensor.to_dense(); {OR_FALL_BACK}",
                stage="inputs",
            )


def unwrapped(model: object) -> nn.Module:
    """The Python module to compile, or a `ModelLoadError` that says why there is none."""
    if not isinstance(model, nn.Module):
        is_class = isinstance(model, type) and issubclass(model, nn.Module)
        raise ModelLoadError(
            f"the model must be a torch.nn.Module, not {'its class' if is_class else type(model).__name__}",
            help="pass an instance; wrap a function in a module, or call .module() on an exported program",
            stage="load",
        )
    return dict(model.named_children()).get(WRAPPED_MODULE, model)


def unreadable(model: nn.Module) -> HalError | None:
    """The error for a model of which no shadow can be made, if this is one."""
    for name, module in model.named_modules():
        if isinstance(module, torch.jit.ScriptModule):
            problem, remedy = "is TorchScript", "pass the Python module that it was made from"
        elif any(map(nn.parameter.is_lazy, [*module.parameters(False), *module.buffers(False)])):
            problem, remedy = "has lazy parameters with no shape yet", "call the model once before compiling it"
        else:
            continue
        return ModelLoadError(f"{name or 'the model'} {problem}", help=f"{remedy}; {OR_FALL_BACK}", stage="load")
    return None


def is_lazy(model: nn.Module) -> bool:
    """Whether any of its tensors has no shape until its first call."""
    return any(map(nn.parameter.is_lazy, [*model.parameters(), *model.buffers()]))


def eval_mode_warning() -> HalWarning:
    """For a model whose mode shows."""
    message = "the model is in training mode, and behaves differently there; it is compiled as in eval()"
    return HalWarning(message, code="eval-mode", help="call model.eval() first; to train it, set gradients=True")
