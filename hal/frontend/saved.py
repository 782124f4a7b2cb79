"""The saved kind of source: an artifact's weights and graphs, with no Python code."""

from __future__ import annotations

import hashlib
import inspect
from contextlib import suppress
from typing import TYPE_CHECKING, Any, Callable, ClassVar, Collection, Mapping, Sequence

import torch
from torch import Tensor, nn

from hal._torch.eager import HOOK_TABLES, buffers_of, children_of, parameters_of, unsaved_buffers_of
from hal.errors import ConfigError, ModelLoadError, UncompiledMethodError, VerificationError
from hal.frontend.calls import Binder, Call
from hal.frontend.constants import decode
from hal.frontend.eager import EagerRun, Observer
from hal.frontend.effects import Effect
from hal.frontend.flat import FlatModule
from hal.frontend.guards import Reads
from hal.frontend.int8 import to_int8
from hal.frontend.isolation import OwnRandomNumbers, reseed
from hal.frontend.repeatability import check_randomness
from hal.frontend.replay import Replay
from hal.frontend.results import ResultSpec
from hal.frontend.shadow import shadow, slots
from hal.frontend.source import Source
from hal.frontend.tensors import agree, plain
from hal.integrations.transformers.processors import tokenizer_of
from hal.jobs.train.setup import training_of

if TYPE_CHECKING:
    from hal.config.schema import Config
    from hal.graph import Graph
    from hal.sizes.symbolic import SymbolicGraph
    from hal.store.artifact import Artifact, SavedVariant

_OF_GENERATION = ("generation_config", "can_generate", "main_input_name", "input_modalities", "output_modalities")


class SavedModel(nn.Module):
    """Has the original's tensors under their names. Called, it runs a saved graph in PyTorch."""

    artifact: ClassVar[Artifact]
    saved_defaults: ClassVar[Mapping[str, Sequence[Any]]]
    """See `Binder.defaults`."""
    ordinary_encoders: ClassVar[tuple[str, ...]]
    """Those of a `Context` in which it was called with gradients on, if it was."""
    padded_weights: ClassVar[str | None]
    """If buckets pad its inputs without a mask: a digest of the weights with which that was found to be harmless."""

    def __getattr__(self, name: str) -> Any:
        """What libraries read from a model. None of it is an attribute, which guards would take as a change."""
        with suppress(AttributeError):
            return super().__getattr__(name)
        found = None
        if name in ("config", "processor"):
            found = getattr(self.artifact, name)
        elif name == "tokenizer":
            found = tokenizer_of(self.artifact.processor)
        elif name in _OF_GENERATION and self.artifact.manifest.model.generation and not self.artifact.plain:
            found = getattr(self.artifact.generator(self), name, None)
        elif name in ("device", "dtype"):
            found = next((getattr(weight, name) for weight in self.parameters() if weight.is_floating_point()), None)
        if found is None:
            kept = "a loaded artifact has only the tensors that it needs, and none of the model's methods but generate"
            raise AttributeError(f"{type(self).__name__} has no attribute {name!r}: {kept}")
        return found

    def load_state_dict(self, state_dict: Mapping[str, Any], *args: Any, **kwargs: Any) -> Any:
        """An int8 artifact also takes the float model's weights, and rounds them as it did the saved ones."""
        given, own = dict(state_dict), self.state_dict()
        for name, weight in state_dict.items() if self.artifact.manifest.config.get("quantize") == "int8" else ():
            integers, scale = own.get(f"{name}.integers"), own.get(f"{name}.scale")
            if integers is None or scale is None:
                continue
            if weight.shape != integers.shape:
                message = f"{name} has the shape {list(weight.shape)}, and the artifact's has {list(integers.shape)}"
                raise ModelLoadError(message, help="load the weights of the same architecture", stage="load")
            rounded = to_int8(
                name, given.pop(name).detach(), [dim for dim, size in enumerate(scale.shape) if size == 1]
            )
            given.update({f"{name}.integers": rounded.integers, f"{name}.scale": rounded.scale})
        return super().load_state_dict(given, *args, **kwargs)

    def check_padded_weights(self) -> None:
        """Raise if the weights have changed, since an artifact has no graph for unpadded inputs to compare with."""
        if self.padded_weights is not None and self.padded_weights != _digest(self.state_dict()):
            raise VerificationError(
                "padding to buckets was checked with the saved weights, and may change the answer with these",
                code="padding",
                help="compile the model from its source with the new weights",
            )

    def generator(self) -> nn.Module:
        """A model without weights, which has transformers' `generate`, and this one's settings for it."""
        if self.artifact.manifest.model.generation is None:
            help = "call generate() before saving the model, or make the artifact with `hal compile --generate`"
            raise UncompiledMethodError("the artifact was not compiled for generate()", help=help, stage="run")
        if self.artifact.plain:
            message = "generate() builds transformers' classes from the artifact, which native=False rules out"
            raise UncompiledMethodError(message, code="untrusted", help="add trust=True if you trust its source")
        generator: nn.Module = self.artifact.generator(self)
        generator.generation_config = self.generation_config
        return generator


def saved_model(artifact: Artifact, tensors: Mapping[str, Tensor]) -> SavedModel:
    """An instance of a class of its own, which has the original's name and the signature of its forward."""
    record = artifact.manifest.model

    def forward(self: SavedModel, /, *args: Any, **kwargs: Any) -> Any:
        state = {name: slot for name, slot in slots(self).items() if name in record.state}
        call = artifact.as_saved(Binder(self, state, record.mutating).bind(args, kwargs))
        saved = artifact.find(call)
        results = Replay(self, saved.graph, None).run(self, [*map(plain, call.tensors)])
        devices = call.result_devices(saved.results.devices)
        return saved.results.unflatten(call, [result.to(device) for result, device in zip(results, devices)], state)

    receiver = inspect.Parameter("_saved_model", inspect.Parameter.POSITIONAL_ONLY)
    vars(forward)["__signature__"] = inspect.Signature([receiver, *record.forward_parameters()])
    defaults = {name: decode(values) for name, values in record.defaults.items()}
    members = {"forward": forward, "artifact": artifact, "saved_defaults": defaults}
    signatures = [each.signature for each in (*artifact.manifest.variants, *artifact.manifest.ladders)]
    members["ordinary_encoders"] = max((tuple(each.get("ordinary_encoders", ())) for each in signatures), default=())
    model: SavedModel = type(record.name, (SavedModel,), members)()
    for name, tensor in tensors.items():
        module: Any = model
        *path, key = name.split(".")
        for part in path:
            module = children_of(module).get(part) or children_of(module).setdefault(part, nn.Module())
        (parameters_of if isinstance(tensor, nn.Parameter) else buffers_of)(module)[key] = tensor
        if record.tensors[name].kind == "attribute":
            unsaved_buffers_of(module).add(key)
    pads_by_value = any(each.rung is None for each in artifact.manifest.variants)
    has_buckets = artifact.manifest.config.get("buckets")
    type(model).padded_weights = _digest(model.state_dict()) if has_buckets and pads_by_value else None
    return model.eval()


def _digest(tensors: Mapping[str, Tensor]) -> str:
    digest = hashlib.sha256()
    for tensor in tensors.values():
        digest.update(plain(tensor.cpu()).flatten().clone().view(torch.uint8).numpy().data)
    return digest.hexdigest()


class SavedSource(Source):
    """It takes the signatures that were saved. Eager PyTorch, for it, is its graphs run operator by operator."""

    live = False
    model: SavedModel

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        every = {name: slot.tensor for name, slot in slots(self.model).items()}
        for name, record in self.model.artifact.manifest.model.tensors.items():
            tied = name != record.key and not self.state.keys() & {name, record.key}
            if tied and not agree([every[name]], [every[record.key]], 0.0):  # Its graphs take only one.
                message = f"{name} and {record.key} were one tensor when the model was saved, and now differ"
                raise ModelLoadError(message, help="give them the same values, or compile the model from its source")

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
        with OwnRandomNumbers() as generators, Observer() as observer:
            results = list(module(*call.tensors))
        run = EagerRun(module, module.results, results, observer.dtypes, generators.drew, reads=Reads(None))
        check_randomness(run, call.tensors)
        return run


def read_source(
    model: nn.Module,
    config: Config,
    state: Collection[str] = (),
    mutating: bool = False,
    effects: tuple[Effect, ...] = (),
) -> Source:
    """The model as it is now. A saved model that was given a hook has Python code again, and is captured anew."""
    training = training_of(model, config.optimizer) if config.training else None
    if isinstance(model, SavedModel) and not any(vars(model)[table] for table in HOOK_TABLES):
        record = model.artifact.manifest.model
        if config.quantize not in (None, model.artifact.manifest.config.get("quantize")):
            raise requantizing_error()
        return SavedSource(model, training, record.state, record.mutating, config.quantize)
    source = Source(model, training, state, mutating, config.quantize, effects)
    source.live = not isinstance(model, SavedModel)
    return source


class _SavedFlatModule(FlatModule):
    """Its model takes flat tensors already."""

    prepare: Callable[[Sequence[Tensor]], object]

    def compute(self, inputs: Sequence[Tensor]) -> tuple[Tensor, ...]:
        self.prepare(inputs)  # Outside the model's forward, which a backend may trace.
        return tuple(self.model(*inputs))


def requantizing_error() -> ConfigError:
    """An artifact's graphs are for its weights as they were saved."""
    message = "quantize cannot be changed for a saved model"
    return ConfigError(message, code="not-supported", help="compile the original model with that setting")
