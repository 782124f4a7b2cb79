"""A model without its source: an artifact's weights and graphs, as a module that PyTorch can run."""

from __future__ import annotations

import contextlib
import inspect
import json
from typing import TYPE_CHECKING, Any, Mapping, NamedTuple

import torch
from torch import Tensor, nn

from hal.errors import ArtifactError, InputError
from hal.model.calls import Binder, Call
from hal.model.layout import Layout, conclude
from hal.model.shadow import slots
from hal.store.layouts import signature_text
from hal.store.manifest import ModelRecord, VariantRecord

if TYPE_CHECKING:
    from hal.graph import Graph

_REQUIRED, _OTHER = "required", "other"


class StoredVariant(NamedTuple):
    """One signature of an artifact. `graph` is None where the model itself is pickled."""

    record: VariantRecord
    layout: Layout
    graph: Graph | None

    @property
    def signature(self) -> str:
        """As `signature_text` gives it."""
        return json.dumps(self.record.signature, sort_keys=True)


class Contents:
    """What all copies of a stored model share."""

    __slots__ = ("record", "variants")

    def __init__(self, record: ModelRecord, variants: list[StoredVariant]) -> None:
        self.record = record
        self.variants = {variant.signature: variant for variant in variants}

    def __deepcopy__(self, memo: Any) -> Contents:
        return self


class StoredModel(nn.Module):
    """Has the original's tensors under their names, and takes the signatures that were saved."""

    contents: Contents

    def run(self, args: Any, kwargs: Any) -> Any:
        """Do as the original did. hal traces this to rebuild an artifact, and verifies against it."""
        from hal.graph.running import run_in_weights_precision

        contents = type(self).contents
        every = slots(self)
        state = {name: every[name] for name in contents.record.state}
        call = Binder(self).bind(args, kwargs, state, mutating=False)
        _, layout, graph = _closest(contents, call)
        assert graph is not None
        inputs = [call.tensors[layout.form.positions.index(place)] for place in range(len(layout.inputs))]
        holder = nn.Module()
        holder._modules["model"] = self
        results = run_in_weights_precision(graph, holder, inputs)
        return conclude(layout, call._replace(tensors=inputs), results, state)


def stored_model(record: ModelRecord, tensors: Mapping[str, Tensor], variants: list[StoredVariant]) -> StoredModel:
    """An instance of a class of its own, which has the original's name and the signature of its forward."""

    def forward(self: StoredModel, /, *args: Any, **kwargs: Any) -> Any:
        return StoredModel.run(self, args, kwargs)

    receiver = inspect.Parameter("_stored_model", inspect.Parameter.POSITIONAL_ONLY)
    vars(forward)["__signature__"] = inspect.Signature([receiver, *(_parameter(*p) for p in record.parameters)])
    model: StoredModel = type(
        record.name, (StoredModel,), {"forward": forward, "contents": Contents(record, variants)}
    )()
    for name, tensor in tensors.items():
        module: Any = model
        *path, key = name.split(".")
        for part in path:
            module = module._modules.setdefault(part, nn.Module())
        (module._parameters if isinstance(tensor, nn.Parameter) else module._buffers)[key] = tensor
        if record.tensors[name].kind == "attribute":
            module._non_persistent_buffers_set.add(key)
    return model.eval()


def parameter_records(signature: inspect.Signature) -> list[tuple[str, str, Any]]:
    """Of the defaults, only those matter that a call may spell out without changing its signature."""

    def default(value: Any) -> Any:
        simple = value is None or isinstance(value, bool)
        return value if simple else _REQUIRED if value is inspect.Parameter.empty else _OTHER

    return [(p.name, p.kind.name, default(p.default)) for p in signature.parameters.values()]


def saved_variant(model: nn.Module, call: Call) -> StoredVariant | None:
    """What a stored model has for this call, or an `InputError`. None for any other model."""
    if not isinstance(model, StoredModel):
        return None
    contents = type(model).contents
    with contextlib.suppress(ArtifactError, KeyError):
        return contents.variants[signature_text(call.signature)]
    raise _unsaved(contents, call)


def _unsaved(contents: Contents, call: Call) -> InputError:
    def listed(inputs: Mapping[str, str]) -> str:
        return ", ".join(f"{name}={spec}" for name, spec in inputs.items())

    return InputError(
        f"the artifact was not compiled for {listed(call.describe()) or 'a call with no inputs'}",
        code="signature",
        notes=[f"it takes {listed(variant.record.report['inputs'])}" for variant in contents.variants.values()][:8],
        help="pass such inputs; or call the model with these too, or give it buckets, before saving it",
        stage="inputs",
    )


def _parameter(name: str, kind: str, default: Any) -> inspect.Parameter:
    value = {_REQUIRED: inspect.Parameter.empty, _OTHER: ...}.get(default, default)
    return inspect.Parameter(name, inspect._ParameterKind[kind], default=value)


def _closest(contents: Contents, call: Call) -> StoredVariant:
    """The variant for this call. Verification runs it in other floating-point types too."""
    given, loosely = json.loads(signature_text(call.signature)), json.loads(signature_text(call.signature, True))

    def loose(tensors: list[Any]) -> list[Any]:
        return [["float" if getattr(torch, dtype).is_floating_point else dtype, *rest] for dtype, *rest in tensors]

    def repeats_hold(positions: list[int]) -> bool:
        return all(call.tensors[positions.index(place)] is tensor for place, tensor in zip(positions, call.tensors))

    fitting = [
        variant
        for variant in contents.variants.values()
        for saved in [variant.record.signature]
        if (saved["arguments"], loose(saved["tensors"])) == (given["arguments"], loosely["tensors"])
        and repeats_hold(saved["positions"])
    ]
    if not fitting:
        raise _unsaved(contents, call)
    return min(fitting, key=lambda v: (v.record.signature["tensors"] != given["tensors"], len(v.layout.inputs)))
