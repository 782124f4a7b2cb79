"""A source: a model as hal read it at one moment."""

from __future__ import annotations

import copy
from dataclasses import replace
from functools import cached_property
from typing import TYPE_CHECKING, Any, Collection, Mapping, Sequence

import torch
from torch import nn

from hal._torch.eager import HOOK_TABLES, WRAPPED_MODULE
from hal.errors import OR_FALL_BACK, HalError, HalWarning, InputError, ModelLoadError
from hal.frontend.calls import Binder, Call
from hal.frontend.eager import EagerRun, carried_pairs, eager_failure, observed, run_once, with_randomness
from hal.frontend.effects import CACHE, Effect, recorded_slots, without_recorded
from hal.frontend.encoders import follow_fast_path
from hal.frontend.finding_effects import find_effects
from hal.frontend.flat import FlatModule, in_precision
from hal.frontend.int8 import quantized
from hal.frontend.pools import made_for
from hal.frontend.results import ResultSpec
from hal.frontend.shadow import in_eval, on_scratch, shadow, slots
from hal.frontend.snapshots import undoing_changes
from hal.frontend.survey import Survey
from hal.frontend.tensors import agree
from hal.frontend.watching import WeightWatch, copy_mapped_weights

if TYPE_CHECKING:
    from hal.graph import Graph
    from hal.sizes.symbolic import SymbolicGraph


class Source:
    """`state` names the model's tensors that forward changes, and `mutating` says whether it writes to any tensor.

    `effects` are the Python values that forward writes to. A job may read the model its own way, in a subclass.
    """

    live = True
    """Whether it has Python code, and so takes any signature and not only those that were saved."""
    keeps_modes = False
    """Whether each module is compiled in the mode that it is in, and not as after `eval()`."""
    tracks_gradients = False
    """Whether a signature says which of its tensors require a gradient."""
    updates_weights = False
    """Whether each run of its program writes to the model's own tensors."""
    why_fixed_sizes: str | None = None
    """Why its graphs cannot have symbolic sizes, if they cannot."""
    weight_marks: Any = WeightWatch
    """The class by which the guards see that a weight has changed."""

    def __init__(
        self,
        model: nn.Module,
        quantize: str | None = None,
        state: Collection[str] = (),
        mutating: bool = False,
        effects: tuple[Effect, ...] = (),
    ) -> None:
        self.model, self.quantize = model, quantize
        self._read(state, mutating, effects)

    def _read(self, state: Collection[str], mutating: bool, effects: tuple[Effect, ...]) -> None:
        model = self.model
        self.state = {name: slot for name, slot in slots(model).items() if name in state}
        self.mutating, self.effects = mutating, effects
        self.binder = Binder(model, self.state, mutating, self.tracks_gradients, effects)
        copy_mapped_weights(model)
        self.survey = Survey(model, self.state, effects, self.keeps_modes, self.weight_marks, WeightWatch)
        self.shared, self._converted = made_for(model)
        """`Request.shared`, and the weights in each precision."""

    def _read_again(self, state: Collection[str], mutating: bool, effects: tuple[Effect, ...]) -> Source:
        source = copy.copy(self)
        vars(source).pop("reference", None)
        source._read(state, mutating, effects)
        return source

    def current(self) -> Source:
        """The model as it is now."""
        return self._read_again(self.state, self.mutating, self.effects)

    def with_state(self, names: Collection[str]) -> Source:
        """The same model, once forward has turned out to write to its inputs or to these tensors."""
        return self._read_again({*self.state, *names}, True, self.effects)

    def with_effects(self, effects: tuple[Effect, ...]) -> Source:
        """The same model, once forward has turned out to write to these Python values."""
        return self._read_again(self.state, self.mutating, effects)

    def new_state(self, run: EagerRun) -> Sequence[str]:
        """The model's tensors that the run changed, and that calls must pass as state from now on."""
        return run.written

    def request_fields(self, results: ResultSpec | None) -> Mapping[str, Any]:
        """Further fields for a backend's `Request`. `results` is None until the inputs are known."""
        return {}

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
        model = shadow(self.model) if self.keeps_modes else in_eval(self.model)
        if self.quantize is None:
            return model
        kept, every = self._converted.setdefault(self.quantize, {}), slots(model)

        def convert(name: str, tensor: torch.Tensor) -> torch.Tensor:
            if name not in kept and name not in self.state:
                kept[name] = quantized(name, every[name])
            return kept.get(name, tensor)

        return shadow(model, convert)

    def converted(self, precision: torch.dtype | None, keep: bool = True) -> nn.Module:
        """A new shadow, with its floating-point tensors in `precision`. With `keep`, all variants share those."""
        kept = self._converted.setdefault(precision, {}) if keep and precision else {}

        def convert(name: str, tensor: torch.Tensor) -> torch.Tensor:
            return kept[name] if name in kept else kept.setdefault(name, in_precision(tensor.detach(), precision))

        return without_recorded(shadow(self.reference, convert), self.effects)

    def flat(self, model: nn.Module, call: Call, results: ResultSpec, precision: torch.dtype | None) -> FlatModule:
        """One of the source's shadows, as a pure function for the call's signature."""
        follow_fast_path(model, call.spec.context.ordinary_encoders)
        return FlatModule(model, call.spec, results, precision)

    def graph(self, call: Call) -> Graph | None:
        """The graph for the call's signature, if it is known without a capture."""
        return None

    def symbolic(self, call: Call) -> SymbolicGraph | None:
        """The graph with symbolic sizes that takes the call, if it is known without a capture."""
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
        carried = carried_pairs(run.spec, call, run.results) or run.spec.carried
        return replace(run, spec=run.spec._replace(carried=carried))

    def mode_warnings(self, call: Call, evaluated: EagerRun) -> list[HalWarning]:
        """A warning if the model, in the mode that the caller left it in, does something other than in eval mode."""
        if self.keeps_modes or not self.model.training:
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
        follow_fast_path(scratch, call.spec.context.ordinary_encoders, stays_fast=True)
        with undoing_changes(scratch) as snapshot:
            watched = [snapshot.before, self.survey] if watch else []
            run = run_once(model, scratch, call.with_effects(()), watched, recorded_slots(self.effects))
            snapshot.reads = run.reads
            drew_past_hal = snapshot.drew_past_hal()
            if self.new_state(run):  # Effects are looked for only once all state is known.
                return replace(run, effects=call.spec.effects)
            run = replace(run, effects=find_effects(self.model, snapshot, run, call))
        if run.effects:
            recorded = run_once(model, scratch, call.with_effects(run.effects), [])
            spec = recorded.spec._replace(reads_storage=run.spec.reads_storage)
            run = replace(run, module=recorded.module, spec=spec, results=recorded.results)
        return with_randomness(run, call.tensors, drew_past_hal)


def without_hook_effects(model: nn.Module, effects: tuple[Effect, ...]) -> tuple[Effect, ...]:
    """What a pre-hook stores is for its own module's use, as with `weight_norm`, so it need not be replayed."""
    every = slots(model)
    hooked = {name for name in recorded_slots(effects) if name in every and vars(every[name].module)[HOOK_TABLES[0]]}
    return tuple(Effect(effect.path, CACHE) if recorded_slots([effect]) & hooked else effect for effect in effects)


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
    """The warning for a model that behaves differently in training mode."""
    message = "the model is in training mode, and behaves differently there; it is compiled as in eval()"
    return HalWarning(message, code="eval-mode", help="call model.eval() first; to train it, set gradients=True")
