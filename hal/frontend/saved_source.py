"""The source for a model that was loaded from an artifact."""

from __future__ import annotations

from typing import TYPE_CHECKING, Callable, Collection, Sequence

import torch
from torch import Tensor, nn

from hal._torch.eager import HOOK_TABLES
from hal.errors import ConfigError, ModelLoadError
from hal.frontend.calls import Call
from hal.frontend.eager import EagerRun, Observer, with_randomness
from hal.frontend.effects import Effect
from hal.frontend.flat import FlatModule
from hal.frontend.guards import Reads
from hal.frontend.isolation import PrivateRng, reseed
from hal.frontend.replay import Replay
from hal.frontend.results import ResultSpec
from hal.frontend.saved import SavedModel
from hal.frontend.shadow import shadow, slots
from hal.frontend.source import Source
from hal.frontend.tensors import agree

if TYPE_CHECKING:
    from hal.graph import Graph
    from hal.sizes.symbolic import SymbolicGraph
    from hal.store.artifact import SavedVariant


class SavedSource(Source):
    """Takes only the signatures that were saved. Its eager run is a saved graph, run operator by operator."""

    live = False
    model: SavedModel

    def _read(self, state: Collection[str], mutating: bool, effects: tuple[Effect, ...]) -> None:
        super()._read(state, mutating, effects)
        every = {name: slot.tensor for name, slot in slots(self.model).items()}
        for name, record in self.model.artifact.manifest.model.tensors.items():
            tied = name != record.key and not self.state.keys() & {name, record.key}
            if tied and not agree([every[name]], [every[record.key]], 0.0):  # Its graphs take only one.
                message = f"{name} and {record.key} were one tensor when the model was saved, and now differ"
                raise ModelLoadError(message, help="give them the same values, or compile the model from its source")

    def current(self) -> Source:
        return read_source(self.model, self.quantize, self.state, self.mutating, self.effects)

    def flat(self, model: nn.Module, call: Call, results: ResultSpec, precision: torch.dtype | None) -> FlatModule:
        runner, module = (
            Replay(model, self._saved(call).graph, precision),
            _SavedFlatModule(model, call.spec, results, precision),
        )
        vars(model)["forward"] = lambda *inputs: runner.run(model, inputs)
        module.prepare = lambda inputs: runner.prepare(model, inputs)
        return module

    def graph(self, call: Call) -> Graph:
        symbolic, graph = self.symbolic(call), self._saved(call).graph
        return symbolic.at(symbolic.domain.values([tensor.shape for tensor in call.tensors])) if symbolic else graph

    def symbolic(self, call: Call) -> SymbolicGraph | None:
        """The graph with symbolic sizes that takes the call, if the artifact has one."""
        saved = self.model.artifact.get(self.model.artifact.as_saved(call))
        return saved.plan.symbolic if saved and saved.plan else None

    def _saved(self, call: Call) -> SavedVariant:
        return self.model.artifact.find(call)

    def _run(self, model: nn.Module, call: Call) -> EagerRun:
        module = self.flat(shadow(model), call, self._saved(call).results, None)
        reseed(0)
        with PrivateRng() as generators, Observer() as observer:
            results = list(module(*call.tensors))
        run = EagerRun(module, module.results, results, observer.dtypes, generators.drew, reads=Reads(None))
        return with_randomness(run, call.tensors)


class _HookedSavedSource(Source):
    """A saved model that was given a hook has Python code again, and is captured anew."""

    live = False

    def current(self) -> Source:
        return read_source(self.model, self.quantize, self.state, self.mutating, self.effects)


def read_source(
    model: nn.Module,
    quantize: str | None = None,
    state: Collection[str] = (),
    mutating: bool = False,
    effects: tuple[Effect, ...] = (),
) -> Source:
    """The model as it is now, for inference."""
    if not isinstance(model, SavedModel):
        return Source(model, quantize, state, mutating, effects)
    if any(vars(model)[table] for table in HOOK_TABLES):
        return _HookedSavedSource(model, quantize, state, mutating, effects)
    manifest = model.artifact.manifest
    if quantize not in (None, manifest.config.get("quantize")):
        raise requantizing_error()
    return SavedSource(model, quantize, manifest.model.state, manifest.model.mutating)


class _SavedFlatModule(FlatModule):
    """The flat module of a saved model, whose graph takes flat tensors already."""

    prepare: Callable[[Sequence[Tensor]], object]

    def compute(self, inputs: Sequence[Tensor]) -> tuple[Tensor, ...]:
        self.prepare(inputs)  # Outside the model's forward, which a backend may trace.
        return tuple(self.model(*inputs))


def requantizing_error() -> ConfigError:
    """An artifact's graphs are for its weights as they were saved."""
    message = "quantize cannot be changed for a saved model"
    return ConfigError(message, code="not-supported", help="compile the original model with that setting")
