"""Signatures, and the specs of calls and results, to and from their records in a manifest."""

from __future__ import annotations

import json
from collections import OrderedDict, deque
from types import SimpleNamespace
from typing import Any, Callable, NamedTuple, Sequence

import torch

from hal.frontend.calls import Call, CallSpec, Signature
from hal.frontend.constants import decode, encode, imported, name_of, torch_constant
from hal.frontend.context import Context
from hal.frontend.results import ResultSpec, Trim
from hal.frontend.tensors import Strides, name_of_dtype
from hal.frontend.tree import TENSOR, Keys, Node, constant, is_container
from hal.store.manifest import LayoutRecord, NodeRecord, SignatureRecord, VariantRecord
from hal.store.placeholders import empty_record as _blank_record  # noqa: F401  # Released pickles of results name it here.
from hal.store.placeholders import record_class, tuple_class

_PLAIN_CLASSES = (dict, list, tuple, OrderedDict, deque, SimpleNamespace, torch.Size)
_SHARED_FIELDS = ("picked", "mutated", "sources", "reads_storage", "loss", "carried")


class Classes(NamedTuple):
    """Finds by name the classes that a result may have instances of, and those that it may hold as values."""

    of_instance: Callable[[str], Any] = imported
    as_value: Callable[[str], Any] = imported


def plain_class(name: str) -> type | None:
    """Like `imported`, but only for classes that do nothing with their data."""
    cls = imported(name)
    return cls if cls in _PLAIN_CLASSES or getattr(cls, "__module__", "") == "torch.return_types" else None


def encode_signature(signature: Signature) -> SignatureRecord:
    """The record is the same in every process."""
    record: SignatureRecord = {
        "arguments": [(name, _encode_node(node)) for name, node in signature.arguments],
        "positions": list(signature.positions),
        "tensors": [(name_of_dtype(dtype), list(shape), str(device)) for shape, dtype, device, _ in signature.types],
    }
    if signature.strides:
        record["strides"] = list(signature.strides)
    default, autocast, encoders = signature.context
    if encoders:
        record["ordinary_encoders"] = list(encoders)
    if Context(default, autocast) != Context():
        record["context"] = name_of_dtype(default), [(device, name_of_dtype(dtype)) for device, dtype in autocast]
    return record


def key_of(record: SignatureRecord) -> str:
    """A signature's record as a key of a dictionary."""
    return json.dumps(record, sort_keys=True)


def encode_layout(call: Call, results: ResultSpec) -> LayoutRecord:
    """How a call and its results are flattened, without the example's values."""
    results = results.without_writes()
    return LayoutRecord(
        arguments=[(name, _encode_node(node)) for name, node in zip(call.spec.names, call.spec.arguments)],
        keywords=sorted(call.spec.keywords),
        positions=call.spec.positions,
        inputs=[(name_of_dtype(tensor.dtype), list(tensor.shape), str(tensor.device)) for tensor in call.tensors],
        result=_encode_node(results.result),
        edits=[(number, _encode_node(node)) for number, node in results.edits],
        results=list(zip(results.names, map(name_of_dtype, results.dtypes), map(str, results.devices))),
        cuts=results.trims,
        **{name: getattr(results, name) for name in _SHARED_FIELDS},
    )


def decode_results(layout: LayoutRecord, find: Classes) -> ResultSpec:
    """Classes that `find` does not give get stand-ins."""
    return ResultSpec(
        result=_decode_node(layout.result, find),
        edits=tuple((number, _decode_node(node, find, exists=True)) for number, node in layout.edits),
        names=tuple(name for name, _, _ in layout.results),
        dtypes=tuple(torch_constant(dtype) for _, dtype, _ in layout.results),
        devices=tuple(torch.device(device) for _, _, device in layout.results),
        trims=tuple(Trim(*trim) for trim in layout.cuts),
        **{name: getattr(layout, name) for name in _SHARED_FIELDS},
    )


def sizeless_key(record: SignatureRecord) -> str:
    """As `key_of`, but equal for signatures that differ only in sizes, as those of one plan do."""
    return key_of({**record, "tensors": [(dtype, [len(shape)], device) for dtype, shape, device in record["tensors"]]})


def alias_key(signature: Signature) -> str:
    """As `key_of`, for a signature in `Table.aliases`, which may have ranks in the place of shapes."""
    types = tuple(
        ([shape] if isinstance(shape, int) else [len(shape), *shape], *rest) for shape, *rest in signature.types
    )
    return key_of(encode_signature(signature._replace(types=types)))


def decode_context(record: VariantRecord) -> Context:
    """The context in a variant's signature."""
    default, autocast = record.signature.get("context", ("float32", []))
    dtypes = tuple((device, torch_constant(dtype)) for device, dtype in autocast)
    return Context(torch_constant(default), dtypes, tuple(record.signature.get("ordinary_encoders", ())))


def decode_call(record: VariantRecord, state: Sequence[str]) -> Call:
    """A variant's example call. Its tensors are zeros that take no memory."""
    saved, layout = record.signature, record.layout
    shared = (
        layout.positions,
        tuple((place, Strides(*strides)) for place, strides in saved.get("strides", ())),
        decode_context(record),
    )
    types = [(torch.Size(s), torch_constant(d), torch.device(where), torch.strided) for d, s, where in saved["tensors"]]
    significant = tuple((name, _decode_node(node, Classes())) for name, node in saved["arguments"])
    nodes = {name: _decode_node(node, Classes()) for name, node in layout.arguments}
    return Call(
        Signature(significant, tuple(types), *shared),
        CallSpec(tuple(nodes), tuple(nodes.values()), frozenset(layout.keywords), tuple(state), *shared),
        [torch.zeros((), dtype=torch_constant(dtype)).expand(shape) for dtype, shape, _ in layout.inputs],
    )


def _encode_node(node: Node) -> Any:
    kind, cls, detail, children = node
    if kind == "tensor":
        return "tensor"
    if kind == "reference":
        return {"reference": detail}
    if kind in ("plain", "constant"):
        return {"value": encode(detail if kind == "plain" else children[0].value)}
    data = {"class": name_of(cls), "children": list(map(_encode_node, children))}
    if kind == "tuple":
        return {**data, "fields": list(getattr(cls, "_fields", ()))}
    return {**data, "items": encode(list(detail.items)), "attributes": list(detail.attributes), "maxlen": detail.maxlen}


def _decode_node(data: NodeRecord, find: Classes, exists: bool = False) -> Node:
    """A container that `exists` is the caller's, and is only filled."""
    if data == "tensor":
        return TENSOR
    if "reference" in data:
        return Node("reference", None, data["reference"])
    if "value" in data:
        return constant(decode(data["value"], find.as_value))
    name, children = data["class"], tuple(_decode_node(child, find) for child in data["children"])
    cls = find.of_instance(name)
    if "fields" in data:
        known = cls is not None and issubclass(cls, tuple) and not hasattr(cls, "__del__")
        return Node("tuple", cls if known else tuple_class(name, tuple(data["fields"])), None, children)
    keys = Keys(tuple(decode(data["items"], find.as_value)), tuple(data["attributes"]), data["maxlen"])
    # With __del__, the data could make an instance do anything as it dies.
    if cls is None or not is_container(cls) or hasattr(cls, "__del__"):
        cls, keys = record_class(name), keys if keys.items or exists else Keys(keys.attributes, (), None)
    return Node("container", cls, keys, children)
