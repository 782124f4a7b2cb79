"""Tensors with one size that depends on values, as `x[mask]` has. They are computed at the largest size possible.

Only the operators here take one, since any other might let the padding into its result.
"""

from __future__ import annotations

import math
from dataclasses import dataclass, replace
from typing import Any, Callable, Sequence

import torch
from torch import Tensor
from torch.utils._pytree import tree_leaves, tree_map_only

from hal_mhlo.lowering.dispatch import complete, rule
from hal_mhlo.lowering.primitives import guard, pad, take, window
from hal_mhlo.lowering.scalars import as_tensor
from hal_mhlo.lowering.tracing import Tracer, Unsupported, aten, is_constant
from hal_mhlo.rules.indexing import checked, span, start_of, true_places
from hal_mhlo.rules.promotion import axes, axis, positions

_RULES: dict[Any, Callable[..., Any]] = {}
"""Each gets the results that export recorded, and then the operator's arguments."""

_UNTAGGED = [getattr(torch.ops.aten, name) for name in ["floor_divide", "fill", "copy", "hardswish", "_prelu_kernel"]]
"""They are pointwise, though PyTorch does not say so."""
# Operators that treat each position of a dimension alone, by the dimensions of their first operand that they mix.
_MIXES: dict[Any, Callable[..., Any]] = {}
for _names, _mixed in {
    "alias _to_copy clone detach full_like zeros_like ones_like permute t transpose unsqueeze cumsum embedding": (
        lambda x, named: []
    ),
    "_softmax _log_softmax amax amin any all argmax argmin cat index_select max mean min prod select slice sort "
    "split_with_sizes sum topk unbind var var_mean": lambda x, named: axes(x, named.get("dim")),
    "squeeze": lambda x, named: [] if x.shape.count(1) == 0 else axes(x, named.get("dim")),
    "linear mm": lambda x, named: [x.dim() - 1],
    "native_layer_norm": lambda x, named: range(x.dim() - len(named["normalized_shape"]), x.dim()),
}.items():
    _MIXES.update({getattr(torch.ops.aten, name): _mixed for name in _names.split()})


@dataclass(frozen=True)
class Bounded:
    """The first `size` positions of `padded` along `dim`. The rest holds anything."""

    padded: Tensor
    dim: int
    size: Tensor
    origin: Any
    """The captured node whose result was the first to have this size."""

    def filled(self, value: Any) -> Tensor:
        """`padded`, with `value` for its padding."""
        return torch.where(positions(self.padded, self.dim) < self.size, self.padded, self.padded.new_full((), value))

    def resized(self, length: int) -> Bounded:
        """With another bound, which export's own checks say is enough."""
        return replace(self, padded=pad(self.padded, self.dim, 0, length - self.padded.shape[self.dim], 0))

    def exactly(self, size: int) -> Tensor:
        """As an ordinary tensor."""
        guard(self.size == size, f"a size that depends on values is not {size}, as the model needs")
        return self.resized(size).padded


def among(arguments: Any) -> list[Bounded]:
    """Those in nested arguments."""
    return [leaf for leaf in tree_leaves(arguments) if isinstance(leaf, Bounded)]


def open_dims(example: Any) -> list[int]:
    """The dimensions of a recorded result whose sizes depend on values."""
    return [dim for dim, size in enumerate(getattr(example, "shape", ())) if not isinstance(size, int)]


def is_needed(op: Any, args: Sequence[Any], kwargs: dict[str, Any], expected: Any) -> bool:
    """Whether a call takes or gives such a tensor, or might: a slice's length may follow from its bounds."""
    sliced_by_value = op is aten.slice.Tensor and not is_constant(args[1:])
    return sliced_by_value or bool(among((args, kwargs))) or any(map(open_dims, tree_leaves(expected)))


def lower(op: Any, args: Sequence[Any], kwargs: dict[str, Any], expected: Any) -> Any:
    """Lower a call for which `is_needed` holds."""
    result = NotImplemented
    if hasattr(op, "_schema") and all(len(open_dims(like)) < 2 for like in tree_leaves(expected)):
        positional, keywords = complete(op, args, kwargs)
        if op in _RULES:
            result = _RULES[op](expected, *positional, **keywords)
        if result is NotImplemented and among(args):
            result = _by_position(op, positional, keywords, expected)
    if result is NotImplemented:
        raise Unsupported("on a size that depends on values" if among(args) else "its shape depends on values")
    return result


def _by_position(op: Any, args: list[Any], kwargs: dict[str, Any], expected: Any) -> Any:
    """The operator on the padded tensors, if it keeps their positions apart."""
    operands, pointwise = among((args, kwargs)), torch.Tag.pointwise in op.tags or op.overloadpacket in _UNTAGGED
    first = operands[0]
    if not pointwise:
        named = dict(zip((argument.name for argument in op._schema.arguments), args))
        own = args[int(op is aten.embedding.default)]
        if op.overloadpacket not in _MIXES or len(among(own)) != len(operands):
            return NotImplemented
        if first.dim in _MIXES[op.overloadpacket](first.padded, named):
            return NotImplemented
    elif not open_dims(expected):  # Another operand has a fixed size there.
        args, kwargs = tree_map_only(
            Bounded, lambda x: x.exactly(expected.shape[x.dim - x.padded.dim()]), (args, kwargs)
        )
        return Tracer.current().apply(op, args, kwargs)
    # The padding must pass the operator's checks: as a divisor, or as an index.
    return _on_padded(op, args, kwargs, expected, filler=int(pointwise))


def _on_padded(op: Any, args: Sequence[Any], kwargs: dict[str, Any], expected: Any, filler: int) -> Any:
    operands = among((args, kwargs))
    length = min(operand.padded.shape[operand.dim] for operand in operands)
    args, kwargs = tree_map_only(Bounded, lambda x: x.resized(length).filled(filler), (args, kwargs))
    results = Tracer.current().apply(op, args, kwargs)
    if not all(map(open_dims, tree_leaves(expected))):
        return NotImplemented
    bounded = [
        replace(operands[0], padded=x, dim=open_dims(like)[0])
        for x, like in zip(*map(tree_leaves, (results, expected)))
    ]
    return bounded[0] if isinstance(expected, Tensor) else bounded


def _chosen(x: Tensor, dim: int, mask: Tensor) -> Bounded:
    """The positions of `x` along `dim` at which a mask is true."""
    return Bounded(take(x, dim, true_places(mask, mask.numel())), dim, mask.sum(), Tracer.current().place)


@rule(aten.nonzero.default, table=_RULES)
def nonzero(expected: Any, x: Any) -> Any:
    if among(x) or not x.dim():
        return NotImplemented
    return Bounded(x.nonzero_static(size=x.numel()), 0, (x != 0).sum(), Tracer.current().place)


@rule(aten.masked_select.default, table=_RULES)
def masked_select(expected: Any, x: Any, mask: Any) -> Any:
    if among((x, mask)):
        return NotImplemented
    x, mask = torch.broadcast_tensors(x, mask)
    return _chosen(x.reshape(-1), 0, mask)


@rule(aten.unique_consecutive.default, table=_RULES)
def first_of_each_run(expected: Any, x: Any, inverse: bool, counts: bool, dim: int | None = None) -> Any:
    if among(x) or inverse or counts or dim is not None:
        return NotImplemented
    flat = x.reshape(-1)
    return _chosen(flat, 0, pad(flat[1:] != flat[:-1], 0, 1, 0, True)), None, None


@rule(aten.index.Tensor, table=_RULES)
def index(expected: Any, x: Any, indices: Sequence[Any]) -> Any:
    given = [(dim, each) for dim, each in enumerate(indices) if each is not None]
    masks = [each for _, each in given if getattr(each, "padded", each).dtype in (torch.bool, torch.uint8)]
    if among((x, masks)) or (masks and len(given) > 1):
        return NotImplemented
    if not masks:
        return _on_padded(aten.index.Tensor, (x, indices), {}, expected, filler=0)
    ((dim, mask),) = given
    return _chosen(x.flatten(dim, dim + mask.dim() - 1), dim, mask.bool())


@rule(aten.index_select.default, table=_RULES)
def index_select(expected: Any, x: Any, dim: int, places: Any) -> Any:
    return NotImplemented if among(x) else _on_padded(aten.index_select.default, (x, dim, places), {}, expected, 0)


@rule(aten.index_put.default, table=_RULES)
def index_put(expected: Any, x: Any, indices: Sequence[Any], values: Any, accumulate: bool) -> Any:
    """The padding is written to one more row, which is then dropped."""
    if among(x) or any(each is None for each in indices):
        return NotImplemented
    if len(indices) == 1 and isinstance(indices[0], Tensor) and indices[0].dtype == torch.bool:
        indices = [
            Bounded(each, 0, indices[0].sum(), None)
            for each in indices[0].nonzero_static(size=indices[0].numel()).unbind(1)
        ]
    if not among(indices[0]) or any(each.padded.dtype == torch.bool for each in among(indices)):
        return NotImplemented
    length = min(each.padded.shape[each.dim] for each in among((indices, values)))
    (first, *others), values = tree_map_only(Bounded, lambda each: each.resized(length), (list(indices), values))
    rows = replace(first, padded=checked(first.filled(0), len(x), from_end=True)).filled(len(x))
    others, values = tree_map_only(Bounded, lambda each: each.filled(0), (others, values))
    return pad(x, 0, 0, 1, 0).index_put((rows, *others), values, accumulate)[:-1]


@rule(aten.sym_size.int, table=_RULES)
def size_of(expected: Any, x: Bounded, dim: int) -> Any:
    return x.size if axis(x.padded, dim) == x.dim else x.padded.shape[dim]


@rule(aten.sym_numel.default, table=_RULES)
def element_count(expected: Any, x: Bounded) -> Tensor:
    return x.size * (x.padded.numel() // x.padded.shape[x.dim])


@rule(aten._assert_tensor_metadata.default, table=_RULES)
def checked_at_export(expected: Any, *args: Any, **kwargs: Any) -> None:
    return None


@rule(aten.select.int, table=_RULES)
def select(expected: Any, x: Bounded, dim: int, place: Any) -> Any:
    if axis(x.padded, dim) != x.dim:
        return NotImplemented
    place = as_tensor(place)
    guard((place >= -x.size) & (place < x.size), "an index is out of range", is_index=True)
    return take(x.padded, x.dim, torch.where(place < 0, place + x.size, place).clamp(0, x.padded.shape[x.dim] - 1))


@rule(aten.slice.Tensor, table=_RULES)
def slice_of(expected: Any, x: Any, dim: int, start: Any, end: Any, step: int) -> Any:
    if among(x) or step != 1:
        return NotImplemented
    dim, size = axis(x, dim), x.shape[dim]
    if not open_dims(expected):
        return window(x, dim, start_of(size, start, end, expected.shape[dim]), expected.shape[dim])
    first, length = span(size, start, end)
    return Bounded(take(x, dim, (first + torch.arange(size)).clamp(max=size - 1)), dim, length, Tracer.current().place)


@rule(aten.view.default, aten._unsafe_view.default, aten.reshape.default, table=_RULES)
def view(expected: Any, x: Any, sizes: Sequence[Any]) -> Any:
    if not among(x):
        return NotImplemented
    each = x.padded.numel() // x.padded.shape[x.dim]
    if not open_dims(expected):
        return x.exactly(expected.numel() // each).reshape(expected.shape)
    (dim,) = open_dims(expected)
    before, after = expected.shape[:dim], expected.shape[dim + 1 :]
    outer, inner, had = math.prod(before), math.prod(after), math.prod(x.padded.shape[: x.dim])
    size, bound = x.size * each // (outer * inner), x.padded.numel() // (outer * inner)
    if had == outer:
        padded = x.padded.reshape(outer, -1)[:, : bound * inner]
    else:  # Each row then starts at a place that depends on the size.
        element = torch.arange(outer)[:, None] * size * inner + torch.arange(bound * inner)
        used, held = (x.size * (each // had)).clamp(min=1), x.padded.numel() // had
        places = element if had == 1 else element // used * held + element % used
        padded = take(x.padded.reshape(-1), 0, places.clamp(max=x.padded.numel() - 1))
    return replace(x, padded=padded.reshape(*before, bound, *after), dim=dim, size=size)


def _reduction(packet: Any, filler: Callable[[Tensor], Any], finish: Callable[[Tensor, Bounded], Tensor]) -> None:
    for op in (getattr(packet, name) for name in ("default", "dim", "dims", "dim_IntList")):

        @rule(op, table=_RULES)
        def across(expected: Any, x: Any, *args: Any, op: Any = op, **kwargs: Any) -> Any:
            if not isinstance(expected, Tensor) or among(args) or open_dims(expected):
                return NotImplemented
            return finish(op(x.filled(filler(x.padded)), *args, **kwargs), x)


def _of_some(result: Tensor, x: Bounded) -> Tensor:
    guard(x.size > 0, "the largest or smallest of no values is asked for")
    return result


def _lowest(x: Tensor) -> Any:
    return -math.inf if x.is_floating_point() else False if x.dtype == torch.bool else torch.iinfo(x.dtype).min


def _highest(x: Tensor) -> Any:
    return math.inf if x.is_floating_point() else True if x.dtype == torch.bool else torch.iinfo(x.dtype).max


for _packet, _neutral in ((aten.sum, 0), (aten.any, 0), (aten.all, 1)):
    _reduction(_packet, lambda x, neutral=_neutral: neutral, lambda result, x: result)  # type: ignore[misc]
for _packet, _filler in ((aten.amax, _lowest), (aten.max, _lowest), (aten.amin, _highest), (aten.min, _highest)):
    _reduction(_packet, _filler, _of_some)
_reduction(aten.mean, lambda x: 0, lambda result, x: result * (x.padded.shape[x.dim] / x.size))
