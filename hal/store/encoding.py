"""Converting to and from a manifest's records: signatures, layouts, size plans, buckets and a model's config."""

from __future__ import annotations

import functools
import json
import logging
from collections import OrderedDict, deque, namedtuple
from types import SimpleNamespace
from typing import Any, Callable, ClassVar, NamedTuple, Sequence

import torch
from pydantic_core import to_jsonable_python
from torch import nn

from hal.frontend.calls import Call, CallSpec, Signature
from hal.frontend.constants import decode, encode, imported, name_of, torch_constant
from hal.frontend.context import Context
from hal.frontend.domain import Constraint, Domain, symbols_in
from hal.frontend.library import model_library
from hal.frontend.results import ResultSpec, Trim
from hal.frontend.tensors import Strides, name_of_dtype
from hal.frontend.tree import TENSOR, Keys, Node, constant, is_container
from hal.pickles import rebuild
from hal.sizes.buckets import Bucket
from hal.sizes.plan import SizePlan
from hal.sizes.symbolic import SymbolicGraph
from hal.store.manifest import (
    ConfigRecord,
    LadderRecord,
    LayoutRecord,
    NodeRecord,
    RungRecord,
    SignatureRecord,
    SizesRecord,
    VariantRecord,
)

log = logging.getLogger("hal")

_PLAIN_CLASSES = (dict, list, tuple, OrderedDict, deque, SimpleNamespace, torch.Size)
# The fields that a record has in common with a `ResultSpec`, and with a `SymbolicGraph`.
_LAYOUT_FIELDS = ("picked", "mutated", "sources", "reads_storage", "loss", "carried")
_SIZES_FIELDS = ("example", "results", "extents", "exact", "rows")


class Classes(NamedTuple):
    """How to find a class by name: one that a result has an instance of, and one that a result holds as a value."""

    of_instance: Callable[[str], Any] = imported
    as_value: Callable[[str], Any] = imported


class Record(OrderedDict):  # type: ignore[type-arg]
    """Plain data in the place of a class that hal must not use or cannot find. Attributes and positions index it."""

    _stands_for: ClassVar[str] = ""

    def __getattr__(self, name: str) -> Any:
        if name not in self:
            raise AttributeError(f"{type(self).__name__} has no {name!r}: it stands in for a class, as plain data")
        return self[name]

    def __getitem__(self, key: Any) -> Any:
        by_position = isinstance(key, slice) or (isinstance(key, int) and key not in self)
        return tuple(self.values())[key] if by_position else super().__getitem__(key)

    def __reduce__(self) -> Any:
        return rebuild, ("record", {"name": self._stands_for}), vars(self), None, iter(self.items())


def empty_record(name: str) -> Any:
    """What unpickling a `Record` starts with."""
    return record_class(name)()


@functools.lru_cache(maxsize=1024)
def record_class(name: str) -> type:
    """A placeholder for the mutable class of this name."""
    return type(_short_name(name), (Record,), {"_stands_for": name})


def _short_name(name: str) -> str:
    return name.rpartition(":")[2].rpartition(".")[2]


@functools.lru_cache(maxsize=1024)
def tuple_class(name: str, fields: tuple[str, ...]) -> type:
    """A placeholder for the tuple class of this name."""
    base = namedtuple("Fields", fields, rename=True) if fields else tuple
    return type(_short_name(name), (base,), {"_stands_for": name, "__slots__": ()})


def plain_class(name: str) -> type | None:
    """Like `imported`, but only for the standard containers, which run no code of their own."""
    cls = imported(name)
    return cls if cls in _PLAIN_CLASSES or getattr(cls, "__module__", "") == "torch.return_types" else None


def encode_signature(signature: Signature) -> SignatureRecord:
    """A signature's record, which is the same in every process."""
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
        **{name: getattr(results, name) for name in _LAYOUT_FIELDS},
    )


def decode_results(layout: LayoutRecord, find: Classes) -> ResultSpec:
    """A class that `find` does not give is replaced by a placeholder."""
    return ResultSpec(
        result=_decode_node(layout.result, find),
        edits=tuple((number, _decode_node(node, find, exists=True)) for number, node in layout.edits),
        names=tuple(name for name, _, _ in layout.results),
        dtypes=tuple(torch_constant(dtype) for _, dtype, _ in layout.results),
        devices=tuple(torch.device(device) for _, _, device in layout.results),
        trims=tuple(Trim(*trim) for trim in layout.cuts),
        **{name: getattr(layout, name) for name in _LAYOUT_FIELDS},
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
    """With `exists`, the container is one of the caller's arguments, which is filled and not built."""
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
    # With __del__, the data could make an instance do anything in its finalizer.
    if cls is None or not is_container(cls) or hasattr(cls, "__del__"):
        cls, keys = record_class(name), keys if keys.items or exists else Keys(keys.attributes, (), None)
    return Node("container", cls, keys, children)


def encode_sizes(symbolic: SymbolicGraph) -> SizesRecord:
    """A symbolic graph's sizes. Its nodes have a file of their own."""
    return SizesRecord(**symbolic.domain._asdict(), **{name: getattr(symbolic, name) for name in _SIZES_FIELDS})


def decode_plan(record: LadderRecord, example: Call, results: ResultSpec, graph: Any) -> SizePlan:
    """A size plan, from its record and the parts of that record that are decoded already."""
    sizes, symbolic = record.sizes, None
    if sizes is not None:
        domain = Domain(sizes.shapes, tuple(Constraint(*each) for each in sizes.constraints), sizes.fixed)
        texts = [size for part in (*sizes.shapes, *sizes.results, sizes.extents, sizes.rows) for size in part]
        known = symbols_in(*texts, *(each.text for each in domain.constraints)) <= sizes.example.keys()
        counts = (len(sizes.shapes), len(sizes.results)) == (len(example.tensors), len(results.names))
        if graph is None or not known or not counts or list(domain.places()) != list(sizes.example):
            raise ValueError("its symbolic sizes do not fit its graph")
        symbolic = SymbolicGraph(graph, domain, **{name: getattr(sizes, name) for name in _SIZES_FIELDS})
    return SizePlan(example, results, record.mode, symbolic, record.buckets, record.why, any_size=record.any_size)


def encode_bucket(bucket: Bucket, plans: Sequence[SizePlan]) -> RungRecord:
    """A bucket's record, which names the bucket's plan by its position in `plans`."""
    position = [plan.symbolic for plan in plans].index(bucket.symbolic)
    return RungRecord(ladder=position, sizes=bucket.sizes, padded=sorted(bucket.padded), rows=bucket.rows)


def decode_bucket(record: RungRecord, plan: SizePlan) -> Bucket:
    """The inverse of `encode_bucket`."""
    if plan.symbolic is None:
        raise ValueError("a bucket's plan has no graph")
    return Bucket(plan.symbolic, record.sizes, frozenset(record.padded), record.rows)


def encode_config(model: nn.Module) -> ConfigRecord | None:
    """None if the model has no config, or if a value in the config has no JSON form."""
    try:
        config = model.config
        data = model_library().config_as_json(config)
        return ConfigRecord(
            transformers=data is not None, data=data or to_jsonable_python(config, fallback=_attributes_as_json)
        )
    except Exception as error:
        if not isinstance(error, AttributeError):
            log.info("the model's config is not saved: %s", error)
        return None


def _attributes_as_json(value: Any) -> dict[str, Any]:
    is_plain = isinstance(value, SimpleNamespace) or is_container(type(value))
    if callable(value) or not is_plain or hasattr(value, "shape"):
        raise TypeError(f"a {type(value).__name__} has no JSON")
    return dict(vars(value))


def decode_config(data: Any) -> Any:
    """The config's JSON data as nested mappings with attribute access."""
    if isinstance(data, dict):
        return record_class("Config")({key: decode_config(value) for key, value in data.items()})
    return list(map(decode_config, data)) if isinstance(data, list) else data
