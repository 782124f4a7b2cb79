"""Embeddings and projections that are split into shards."""

from __future__ import annotations

from typing import Any, Callable, Sequence

import torch
from torch import Tensor, nn

from hal_ipu.planning.serialization import Cut

Product = Callable[[Tensor, Tensor, str, int], Tensor]
"""A matrix product, given a serialization mode and factor."""


def apply_cuts(model: nn.Module, cuts: Sequence[Cut], product: Product) -> dict[int, list[tuple[Tensor, slice]]]:
    """Rebuild the modules. Returns the shards of each table, with their rows, by the table's id."""
    tables: dict[int, tuple[Tensor, nn.ModuleList]] = {}  # Modules that share a table share its parts.
    for cut in {id(model.get_submodule(cut.name)): cut for cut in cuts}.values():
        module: Any = model.get_submodule(cut.name)
        if cut.mode != "rows":
            _derive(module, _SerializedLinear, serialization=(product, cut.mode, cut.factor))
            continue
        table, size = module.weight, -(-len(module.weight) // cut.factor)
        if id(table) not in tables:
            parts = (_Rows(module, slice(start, start + size)) for start in range(0, len(table), size))
            tables[id(table)] = table, nn.ModuleList(parts)
        del module._parameters["weight"]
        _derive(module, _SplitEmbedding if isinstance(module, nn.Embedding) else _SplitLinear)
        module.parts = tables[id(table)][1]
    return {key: [(part.weight, part.span) for part in parts] for key, (_, parts) in tables.items()}  # type: ignore[misc]


class _Rows(nn.Module):
    """Some rows of an embedding or of a projection."""

    def __init__(self, whole: Any, span: slice) -> None:
        super().__init__()
        self.weight = nn.Parameter(whole.weight.data[span], whole.weight.requires_grad)
        self.span = span
        padding = getattr(whole, "padding_idx", None)
        self._padding = padding - span.start if padding in range(span.start, span.stop) else None

    def forward(self, x: Tensor) -> Tensor:
        if x.is_floating_point():
            return x @ self.weight.t()
        local: Tensor = x - self.span.start
        mine = (local >= 0) & (local < len(self.weight))
        rows = nn.functional.embedding(local * mine, self.weight, self._padding)
        return rows * mine.unsqueeze(-1).to(rows.dtype)


class _Split(nn.Module):
    parts: nn.ModuleList

    @property
    def weight(self) -> Tensor:
        """For code that reads the table directly."""
        return torch.cat([part.get_parameter("weight") for part in self.parts])


class _SplitEmbedding(_Split, nn.Embedding):  # type: ignore[override]
    def forward(self, input: Tensor) -> Tensor:
        found: list[Tensor] = [part(input) for part in self.parts]
        return sum(found[1:], found[0])


class _SplitLinear(_Split, nn.Linear):  # type: ignore[override]
    def forward(self, input: Tensor) -> Tensor:
        result = torch.cat([part(input) for part in self.parts], -1)
        return result if self.bias is None else result + self.bias


class _SerializedLinear(nn.Linear):
    serialization: tuple[Product, str, int]

    def forward(self, input: Tensor) -> Tensor:
        product, mode, factor = self.serialization
        result = product(input, self.weight.t(), mode, factor)
        return result if self.bias is None else result + self.bias


def _derive(module: nn.Module, replacement: type[nn.Module], **attributes: Any) -> None:
    """Slip `replacement` in under the module's own class, so that a subclass, such as a scaled table, still applies."""
    own = type(module)
    module.__class__ = replacement if issubclass(replacement, own) else type(own.__name__, (own, replacement), {})
    vars(module).update(attributes)
