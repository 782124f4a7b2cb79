"""The tracer's symbolic sizes as text, in the grammar of `hal.graph.domain`."""

from __future__ import annotations

import re
from typing import Any

import torch
from torch import Tensor, fx

from hal._torch.tracing import as_python, expression_of
from hal.graph.domain import parsed
from hal.graph.nodes import SYMBOLIC


class SizePrinter:
    """It names the symbols of a graph's inputs s0, s1 and so on, in order, so that equal graphs print alike."""

    def __init__(self, module: fx.GraphModule) -> None:
        inputs = [node.meta.get("val") for node in module.graph.find_nodes(op="placeholder")]
        sizes = [size for tensor in inputs if isinstance(tensor, Tensor) for size in tensor.shape]
        symbols = [each for size in sizes if isinstance(size, torch.SymInt) and (each := expression_of(size)).is_Symbol]
        self._names = {str(symbol): f"s{number}" for number, symbol in enumerate(dict.fromkeys(symbols))}
        self._is_symbolic = any(isinstance(size, torch.SymInt) for size in sizes)
        self._known: dict[Any, Any] = {}

    def size(self, number: Any) -> Any:
        """A number or an expression; or None if the inputs' sizes do not settle it."""
        if not isinstance(number, SYMBOLIC):
            return number
        return self.text(expression_of(number)) if self._is_symbolic else None

    def text(self, expression: Any) -> Any:
        """As `size`, for a sympy expression."""
        if expression not in self._known:
            self._known[expression] = self._printed(expression)
        return self._known[expression]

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
