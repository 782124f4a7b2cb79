"""Small tensors whose values a trace may depend on, such as the sizes of pictures."""

from __future__ import annotations

from contextlib import contextmanager, nullcontext
from typing import Any, Iterator, Mapping

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

from hal._torch.eager import tree_flatten, without_any_modes
from hal._torch.tracing import is_tracing


@contextmanager
def known_values(values: Mapping[str, Any], device: torch.device) -> Iterator[dict[str, Tensor]]:
    """Tensors with these values. Within the block, whatever is computed from them alone is a constant of the trace."""
    with _Folding() if values and is_tracing() else nullcontext():
        yield {name: torch.tensor(value, device=device) for name, value in values.items()}


class _Folding(TorchFunctionMode):
    """Computes at once what depends only on Python's numbers."""

    def __init__(self) -> None:
        super().__init__()
        self._known: dict[int, Tensor] = {}

    def __torch_function__(self, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        leaves = tree_flatten((args, kwargs or {}))[0]
        tensors = [leaf for leaf in leaves if isinstance(leaf, (Tensor, torch.SymInt))]
        if not (tensors or function in (torch.tensor, torch.arange)) or any(id(t) not in self._known for t in tensors):
            return function(*args, **(kwargs or {}))
        with without_any_modes():
            result = function(*args, **(kwargs or {}))
        self._known.update({id(leaf): leaf for leaf in tree_flatten(result)[0] if isinstance(leaf, Tensor)})
        return result
