"""Each node's example (its `meta["val"]`) to and from JSON, with symbolic sizes as text."""

from __future__ import annotations

import functools
import re
from typing import Any

import torch
from torch import Tensor, fx

from hal._torch.tracing import as_python, assume, expression_of, fake_tensors
from hal.frontend.constants import decode, encode, torch_constant
from hal.frontend.domain import Size, Values, evaluate, parsed
from hal.graph.nodes import SYMBOLIC

FakeTensor, FakeTensorMode = fake_tensors()

_SYMBOL_FACTORIES = {
    "SymInt": "create_unbacked_symint",
    "SymFloat": "create_unbacked_symfloat",
    "SymBool": "create_unbacked_symbool",
}


class SizePrinter:
    """Prints the tracer's symbolic sizes in the grammar of `hal.frontend.domain`.

    The symbols of the graph's inputs are named s0, s1 and so on, in order, so that equal graphs print alike.
    """

    def __init__(self, module: fx.GraphModule) -> None:
        inputs = [node.meta.get("val") for node in module.graph.find_nodes(op="placeholder")]
        sizes = [size for tensor in inputs if isinstance(tensor, Tensor) for size in tensor.shape]
        symbols = [each for size in sizes if isinstance(size, torch.SymInt) and (each := expression_of(size)).is_Symbol]
        self._names = {str(symbol): f"s{number}" for number, symbol in enumerate(dict.fromkeys(symbols))}
        self._is_symbolic = any(isinstance(size, torch.SymInt) for size in sizes)
        self.text = functools.cache(self._printed)
        """As `size`, for a sympy expression."""

    def size(self, number: Any) -> Any:
        """A size as a number or an expression; None if it does not follow from the inputs' sizes."""
        if not isinstance(number, SYMBOLIC):
            return number
        return self.text(expression_of(number)) if self._is_symbolic else None

    def _printed(self, expression: Any) -> Any:
        if expression.is_Integer:
            return int(expression)
        if not all(str(symbol) in self._names for symbol in expression.free_symbols):
            return None
        try:
            plain = re.sub(r"\b(math\.|torch\._?sym_)", "", as_python(expression))
            text = re.sub(r"\w+", lambda word: self._names.get(word[0], word[0]), plain)
            parsed(text)
        except (ValueError, SyntaxError, NotImplementedError):
            return None
        return text


def encode_example(value: Any, printer: SizePrinter) -> Any:
    """An example as JSON. Each size in it is a number, an expression, or None if it depends on tensors' values."""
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
    addressing = list(map(printer.size, [value.storage_offset(), *value.stride()]))
    return data if None in shape + addressing else {**data, "offset": addressing[0], "strides": addressing[1:]}


def sizes_of(data: Any) -> Any:
    """The sizes in an encoded example: a tensor's shape, a number's expression, or a list for several results."""
    if isinstance(data, list):
        return list(map(sizes_of, data))
    if not isinstance(data, dict):
        return None
    return tuple(data["shape"]) if "shape" in data else data.get("size")


class ExampleDecoder:
    """Makes the fake tensors that a captured graph has in `meta["val"]`. Without `values`, sizes stay symbolic."""

    def __init__(self, values: Values | None = None) -> None:
        self._mode = FakeTensorMode()
        self._values = values
        self._shape_env: Any = None
        self._symbolic: dict[str, Any] = {}

    def decode(self, data: Any) -> Any:
        if isinstance(data, list):
            return list(map(self.decode, data))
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

        self._shape_env = self._shape_env or ShapeEnv()
        with self._shape_env.ignore_fresh_unbacked_symbols():
            return getattr(self._shape_env, _SYMBOL_FACTORIES[kind])()
