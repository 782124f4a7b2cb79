"""A model that was loaded from an artifact, with its weights and graphs but no Python code; and its kind of source."""

from __future__ import annotations

import hashlib
import inspect
from contextlib import suppress
from typing import TYPE_CHECKING, Any, Callable, ClassVar, Collection, Mapping, Sequence

import torch
from torch import Tensor, nn

from hal._torch.eager import HOOK_TABLES, buffers_of, children_of, parameters_of, unsaved_buffers_of
from hal.errors import ConfigError, ModelLoadError, VerificationError
from hal.frontend.calls import Binder, Call
from hal.frontend.constants import decode
from hal.frontend.eager import EagerRun, Observer, with_randomness
from hal.frontend.effects import Effect
from hal.frontend.flat import FlatModule
from hal.frontend.guards import Reads
from hal.frontend.int8 import to_int8
from hal.frontend.isolation import PrivateRng, reseed
from hal.frontend.library import model_library
from hal.frontend.replay import Replay
from hal.frontend.results import ResultSpec
from hal.frontend.shadow import shadow, slots
from hal.frontend.source import Source
from hal.frontend.tensors import agree, plain

if TYPE_CHECKING:
    from hal.graph import Graph
    from hal.sizes.symbolic import SymbolicGraph
    from hal.store.artifact import Artifact


class SavedModel(nn.Module):
    """Holds the original model's tensors under their own names. A call runs a saved graph in PyTorch."""

    artifact: ClassVar[Artifact]
    saved_defaults: ClassVar[Mapping[str, Sequence[Any]]]
    """See `Binder.defaults`."""
    ordinary_encoders: ClassVar[tuple[str, ...]]
    """`Context.ordinary_encoders` of the saved calls that had gradients on, if there were any."""
    padded_weights: ClassVar[str | None]
    """If buckets pad the inputs without a mask: a digest of the weights that the padding was checked with."""

    def __getattr__(self, name: str) -> Any:
        """Attributes that libraries read. They are not stored on the module, since guards would see a change."""
        with suppress(AttributeError):
            return super().__getattr__(name)
        found = model_library().saved_attribute(self, name)
        if found is None and name == "config":
            found = self.artifact.config
        elif name in ("device", "dtype"):
            found = next((getattr(weight, name) for weight in self.parameters() if weight.is_floating_point()), None)
        if found is None:
            kept = "a loaded artifact has only the tensors that it needs, and none of the model's own Python code"
            raise AttributeError(f"{type(self).__name__} has no attribute {name!r}: {kept}")
        return found

    def load_state_dict(self, state_dict: Mapping[str, Any], *args: Any, **kwargs: Any) -> Any:
        """An int8 artifact also takes the float model's weights, and quantizes them like the saved weights."""
        given, own = dict(state_dict), self.state_dict()
        for name, weight in state_dict.items() if self.artifact.manifest.config.get("quantize") == "int8" else ():
            integers, scale = own.get(f"{name}.integers"), own.get(f"{name}.scale")
            if integers is None or scale is None:
                continue
            if weight.shape != integers.shape:
                message = f"{name} has the shape {list(weight.shape)}, and the artifact's has {list(integers.shape)}"
                raise ModelLoadError(message, help="load the weights of the same architecture", stage="load")
            shared_dims = [dim for dim, size in enumerate(scale.shape) if size == 1]
            rounded = to_int8(name, given.pop(name).detach(), shared_dims)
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


def saved_model(artifact: Artifact, tensors: Mapping[str, Tensor]) -> SavedModel:
    """Build the model, in a new subclass that has the original's name and the signature of its forward."""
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


class _LoadedSource(Source):
    """The source for a saved model. A hook gives such a model Python code again, and then it is captured anew."""

    live = False

    def current(self) -> Source:
        return read_source(self.model, self.quantize, self.state, self.mutating, self.effects)


class SavedSource(_LoadedSource):
    """Takes only the signatures that were saved. Its eager run is a saved graph, run operator by operator."""

    model: SavedModel

    def _read(self, state: Collection[str], mutating: bool, effects: tuple[Effect, ...]) -> None:
        super()._read(state, mutating, effects)
        every = {name: slot.tensor for name, slot in slots(self.model).items()}
        for name, record in self.model.artifact.manifest.model.tensors.items():
            tied = name != record.key and not self.state.keys() & {name, record.key}
            if tied and not agree([every[name]], [every[record.key]], 0.0):  # Its graphs take only one.
                message = f"{name} and {record.key} were one tensor when the model was saved, and now differ"
                raise ModelLoadError(message, help="give them the same values, or compile the model from its source")

    def flat(self, model: nn.Module, call: Call, results: ResultSpec, precision: torch.dtype | None) -> FlatModule:
        runner = Replay(model, self.model.artifact.find(call).graph, precision)
        module = _SavedFlatModule(model, call.spec, results, precision)
        vars(model)["forward"] = lambda *inputs: runner.run(model, inputs)
        module.prepare = lambda inputs: runner.prepare(model, inputs)
        return module

    def graph(self, call: Call) -> Graph:
        symbolic, graph = self.symbolic(call), self.model.artifact.find(call).graph
        return symbolic.at(symbolic.domain.values([tensor.shape for tensor in call.tensors])) if symbolic else graph

    def symbolic(self, call: Call) -> SymbolicGraph | None:
        saved = self.model.artifact.get(self.model.artifact.as_saved(call))
        return saved.plan.symbolic if saved and saved.plan else None

    def _run(self, model: nn.Module, call: Call) -> EagerRun:
        module = self.flat(shadow(model), call, self.model.artifact.find(call).results, None)
        reseed(0)
        with PrivateRng() as generators, Observer() as observer:
            results = list(module(*call.tensors))
        run = EagerRun(module, module.results, results, observer.dtypes, generators.drew, reads=Reads(None))
        return with_randomness(run, call.tensors)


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
        return _LoadedSource(model, quantize, state, mutating, effects)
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
