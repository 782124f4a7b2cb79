"""Signatures, and the structure of arguments and results, as JSON."""

from __future__ import annotations

import functools
import json
from collections import OrderedDict, namedtuple
from typing import Any, ClassVar

import torch

from hal.model.calls import Form
from hal.model.constants import decode, encode, imported, name_of, torch_constant
from hal.model.flat import Outcome, Structure
from hal.model.layout import Layout
from hal.model.tree import TENSOR, Keys, Node, constant, is_container


class Record(OrderedDict):  # type: ignore[type-arg]
    """Stands in for a class that is not imported: a mapping with attribute access, and access by position."""

    _stands_for: ClassVar[str] = ""

    def __getattr__(self, name: str) -> Any:
        if name not in self:
            raise AttributeError(
                f"{type(self).__name__} has no {name!r}: it stands in for a class that is not imported"
            )
        return self[name]

    def __getitem__(self, key: Any) -> Any:
        by_position = isinstance(key, slice) or (isinstance(key, int) and key not in self)
        return tuple(self.values())[key] if by_position else super().__getitem__(key)

    def __reduce__(self) -> Any:
        return _blank_record, (self._stands_for,), vars(self), None, iter(self.items())


def _blank_record(name: str) -> Any:
    return _record_class(name)()


@functools.lru_cache(maxsize=None)
def _record_class(name: str) -> type:
    return type(_short(name), (Record,), {"_stands_for": name})


def _short(name: str) -> str:
    return name.rpartition(":")[2].rpartition(".")[2]


def signature_text(signature: Any, any_float: bool = False) -> str:
    """A call's signature, the same in every process. With `any_float`, floating-point dtypes are all alike."""
    if isinstance(signature, str):
        return signature
    arguments, kinds, positions = signature
    tensors = [
        ["float" if any_float and dtype.is_floating_point else encode(dtype)["torch"], list(shape), str(device)]
        for shape, dtype, device, _ in kinds
    ]
    nodes = [[name, _encode_node(node)] for name, node in arguments]
    return json.dumps({"arguments": nodes, "positions": positions, "tensors": tensors}, sort_keys=True)


def encode_layout(layout: Layout) -> dict[str, Any]:
    """JSON for everything but the examples' values."""
    form, outcome = layout.form, layout.outcome
    return {
        "arguments": [[name, _encode_node(node)] for name, node in zip(form.names, form.arguments)],
        "keywords": sorted(form.keywords),
        "positions": list(form.positions),
        "inputs": [[encode(t.dtype)["torch"], list(t.shape), str(t.device)] for t in layout.inputs],
        "result": _encode_node(outcome.structure.result),
        "edits": [[number, _encode_node(node)] for number, node in outcome.structure.edits],
        "results": [
            [name, encode(dtype)["torch"], str(device)]
            for name, dtype, device in zip(outcome.names, outcome.dtypes, outcome.devices)
        ],
        "picked": list(outcome.picked),
        "mutated": list(outcome.mutated),
        "sources": list(outcome.sources),
        "reads_storage": outcome.reads_storage,
        "loss": layout.loss,
        "cuts": [list(cut) for cut in layout.cuts],
    }


def decode_layout(data: dict[str, Any], state: tuple[str, ...]) -> Layout:
    """The inverse of `encode_layout`, with zeros as examples."""
    names = tuple(name for name, _ in data["arguments"])
    nodes = tuple(_decode_node(node) for _, node in data["arguments"])
    form = Form(names, nodes, frozenset(data["keywords"]), state, tuple(data["positions"]))
    edits = tuple((number, _decode_node(node)) for number, node in data["edits"])
    outcome = Outcome(
        Structure(_decode_node(data["result"]), edits),
        tuple(data["picked"]),
        tuple(data["mutated"]),
        tuple(data["sources"]),
        names=tuple(name for name, _, _ in data["results"]),
        dtypes=tuple(torch_constant(dtype) for _, dtype, _ in data["results"]),
        devices=tuple(torch.device(device) for _, _, device in data["results"]),
        reads_storage=data["reads_storage"],
    )
    inputs = [torch.zeros(shape, dtype=torch_constant(dtype)) for dtype, shape, _ in data["inputs"]]
    return Layout(form, outcome, inputs, data["loss"], tuple(map(tuple, data["cuts"])))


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


def _decode_node(data: Any) -> Node:
    if data == "tensor":
        return TENSOR
    if "reference" in data:
        return Node("reference", None, data["reference"])
    if "value" in data:
        return constant(decode(data["value"]))
    name, children = data["class"], tuple(map(_decode_node, data["children"]))
    cls = imported(name)
    if hasattr(cls, "__del__"):  # The data could make such an instance do anything as it dies.
        cls = None
    if "fields" in data:
        if cls is None or not issubclass(cls, tuple):
            cls = _tuple_class(name, tuple(data["fields"]))
        return Node("tuple", cls, None, children)
    keys = Keys(tuple(decode(data["items"])), tuple(data["attributes"]), data["maxlen"])
    if cls is None or not is_container(cls):
        cls, keys = _record_class(name), keys if keys.items else Keys(keys.attributes, (), None)
    return Node("container", cls, keys, children)


@functools.lru_cache(maxsize=None)
def _tuple_class(name: str, fields: tuple[str, ...]) -> type:
    base = namedtuple("Fields", fields, rename=True) if fields else tuple
    return type(_short(name), (base,), {"_stands_for": name, "__slots__": ()})
