"""The example in each node's `meta["val"]`, to and from JSON."""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor

from hal._torch.tracing import assume, fake_tensors
from hal.frontend.constants import decode, encode, torch_constant
from hal.graph.domain import Size, Values, evaluate
from hal.graph.nodes import (
    SYMBOLIC,
)
from hal.graph.stored.printing import SizePrinter

FakeTensor, FakeTensorMode = fake_tensors()

_SYMBOLS = {
    "SymInt": "create_unbacked_symint",
    "SymFloat": "create_unbacked_symfloat",
    "SymBool": "create_unbacked_symbool",
}


def encode_example(value: Any, printer: SizePrinter) -> Any:
    """A size is a number, an expression, or None if it depends on values."""
    if isinstance(value, (list, tuple)):
        return [encode_example(each, printer) for each in value]
    if isinstance(value, SYMBOLIC):
        size = printer.size(value)
        return {"symbol": type(value).__name__, **({} if size is None else {"size": size})}
    if not isinstance(value, Tensor):
        return encode(value)
    shape = list(map(printer.size, value.shape))
    data = {"dtype": encode(value.dtype)["torch"], "shape": shape, "device": str(value.device)}
    if value.layout != torch.strided:
        return {**data, "layout": encode(value.layout)["torch"]}
    placing = list(map(printer.size, [value.storage_offset(), *value.stride()]))
    return data if None in shape + placing else {**data, "offset": placing[0], "strides": placing[1:]}


def sizes_of(data: Any) -> Any:
    """For a tensor, its shape as a tuple; for a number, its expression; for several results, a list."""
    if isinstance(data, list):
        return list(map(sizes_of, data))
    if not isinstance(data, dict):
        return None
    return tuple(data["shape"]) if "shape" in data else data.get("size")


class Examples:
    """Makes the fake tensors that a captured graph has in `meta["val"]`. Without `values`, sizes stay symbolic."""

    def __init__(self, values: Values | None = None) -> None:
        self._mode = FakeTensorMode()
        self._values = values
        self._shapes: Any = None
        self._symbolic: dict[str, Any] = {}

    def make(self, data: Any) -> Any:
        if isinstance(data, list):
            return list(map(self.make, data))
        if isinstance(data, dict) and "symbol" in data:
            known = "size" in data and self._values is not None
            return self._size(data["size"]) if known else self._symbol(data["symbol"])
        if not isinstance(data, dict) or "shape" not in data:
            return decode(data)
        dtype = torch_constant(data["dtype"])
        if "layout" in data:
            shape = [size if isinstance(size, int) else 0 for size in data["shape"]]
            meta = torch.empty(shape, dtype=dtype, device="meta", layout=torch.sparse_coo)
            return FakeTensor(self._mode, meta, torch.device(data["device"]))
        shape = list(map(self._size, data["shape"]))
        offset, *strides = map(self._size, [data.get("offset", 0), *data.get("strides", ())])
        if "strides" in data and all(isinstance(number, int) for number in (*shape, offset, *strides)):
            extent = offset + 1 + sum(max(size - 1, 0) * step for size, step in zip(shape, strides))
            meta = torch.empty(extent, dtype=dtype, device="meta").as_strided(shape, strides, offset)
        else:
            meta = torch.empty(shape, dtype=dtype, device="meta")
        return FakeTensor(self._mode, meta, torch.device(data["device"]))

    def _size(self, size: Size | None) -> Any:
        if isinstance(size, int) or (size is not None and self._values is not None):
            return evaluate(size, self._values or {})
        if size is None or size not in self._symbolic:
            made = self._symbol("SymInt")
            assume(made >= 0)
            return made if size is None else self._symbolic.setdefault(size, made)
        return self._symbolic[size]

    def _symbol(self, kind: str) -> Any:
        from torch.fx.experimental.symbolic_shapes import ShapeEnv  # It imports sympy, which few graphs need.

        self._shapes = self._shapes or ShapeEnv()
        with self._shapes.ignore_fresh_unbacked_symbols():
            return getattr(self._shapes, _SYMBOLS[kind])()
