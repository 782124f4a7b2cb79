"""An artifact's weights and graphs as a module, with no Python code of the model's."""

from __future__ import annotations

import hashlib
import inspect
from contextlib import suppress
from typing import TYPE_CHECKING, Any, ClassVar, Mapping, Sequence

import torch
from torch import Tensor, nn

from hal._torch.eager import buffers_of, children_of, parameters_of, unsaved_buffers_of
from hal.errors import ModelLoadError, VerificationError
from hal.frontend.calls import Binder
from hal.frontend.constants import decode
from hal.frontend.int8 import to_int8
from hal.frontend.library import model_library
from hal.frontend.replay import Replay
from hal.frontend.shadow import slots
from hal.frontend.tensors import plain

if TYPE_CHECKING:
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
