"""Finding a backend's tie-breaks in its results, by following an operator's outputs through views, copies and casts."""

from __future__ import annotations

from typing import Any, NamedTuple, Sequence

import torch
from torch import Tensor

from hal._torch.eager import arguments_of, storage_identity, tree_flatten, tree_map

_COPYING = ("clone", "_to_copy", "copy")
_REARRANGING = ("cat", "stack", "flip", "roll", "repeat", "slice_scatter", "select_scatter")


class Hint(NamedTuple):
    """A backend's own values for an operator's output, as far as they are `known`."""

    values: Tensor
    known: Tensor

    @staticmethod
    def blank(like: Tensor) -> Hint:
        """A hint with no known value."""
        return Hint(torch.zeros(like.shape, dtype=like.dtype), torch.zeros(like.shape, dtype=torch.bool))


class Site(NamedTuple):
    """An output that depends on a tie-break, numbered in running order, so that it is equal at any precision."""

    number: int
    shape: torch.Size


class Origins:
    """Gives each element of a site a label above 0. Labels are kept by storage, so views share them."""

    def __init__(self) -> None:
        self._labels: dict[int, tuple[Tensor, Tensor]] = {}
        self._sites: list[tuple[Site, Tensor, int]] = []
        self._next_label = 1
        self._length = 0

    def start(self, site: Site, output: Tensor, length: int) -> None:
        """Label an output. A cast keeps its labels only if it keeps every index below `length`."""
        self._sites.append((site, output, self._next_label))
        self._length = max(self._length, length)
        self._label(output, torch.arange(output.numel()).view(output.shape) + self._next_label)
        self._next_label += output.numel()

    def follow(self, name: str, op: Any, args: Sequence[Any], kwargs: dict[str, Any], result: Any) -> None:
        """After an operator has run, copy labels to its result, or clear the labels of the tensors that it wrote to."""
        tensors = [leaf for leaf in tree_flatten(args)[0] if isinstance(leaf, Tensor)]
        moves = name in (*_COPYING, *_REARRANGING) and "out" not in kwargs
        moves = moves and any(map(self._is_labelled, tensors))
        if moves and all(self._cast_keeps_indices(tensor.dtype, result.dtype) for tensor in tensors):
            labels = tree_map(lambda leaf: self._labels_of(leaf) if isinstance(leaf, Tensor) else leaf, args)
            self._label(result, labels[name == "copy"].clone() if name in _COPYING else op(*labels, **kwargs))
            return
        if torch.Tag.inplace_view not in getattr(op, "tags", ()):
            written = [value for _, value, writes in arguments_of(op, args, kwargs) if writes]
            for tensor in filter(self._is_labelled, tree_flatten(written)[0]):
                self._labels_of(tensor).zero_()

    def hints(self, results: Sequence[Tensor], actual: Sequence[Tensor]) -> dict[Site, Hint]:
        """What a backend's `actual` results hold in the places where eager's `results` have labels."""
        hints: dict[Site, Hint] = {}
        for result, backends in zip(results, actual):
            for site, output, first in self._sites if self._is_labelled(result) else ():
                places = self._labels_of(result) - first
                own = (places >= 0) & (places < site.shape.numel())
                if own.any():
                    values, known = hints.setdefault(site, Hint.blank(output))
                    values.view(-1)[places[own]] = backends.detach().cpu()[own].to(values.dtype)
                    known.view(-1)[places[own]] = True
        return hints

    def _cast_keeps_indices(self, old: torch.dtype, new: torch.dtype) -> bool:
        indices = torch.arange(self._length)
        truncates = old.is_floating_point > new.is_floating_point or old.is_complex or new.is_complex
        return old == new or (not truncates and indices.to(new).long().equal(indices))

    def _is_labelled(self, tensor: Any) -> bool:
        if not isinstance(tensor, Tensor) or tensor.layout != torch.strided:
            return False
        owner, labels = self._labels.get(storage_identity(tensor), (None, ()))
        return owner is not None and owner.dtype == tensor.dtype and len(labels) == _capacity(tensor)

    def _labels_of(self, tensor: Tensor) -> Tensor:
        if not self._is_labelled(tensor):
            return torch.zeros(tensor.shape, dtype=torch.int64)
        labels = self._labels[storage_identity(tensor)][1]
        return labels.as_strided(tensor.shape, tensor.stride(), tensor.storage_offset())

    def _label(self, tensor: Tensor, labels: Tensor) -> None:
        if not self._is_labelled(tensor):  # The tensor is kept, so that no other storage takes its identity.
            self._labels[storage_identity(tensor)] = tensor, torch.zeros(_capacity(tensor), dtype=torch.int64)
        self._labels_of(tensor).copy_(labels)


def _capacity(tensor: Tensor) -> int:
    return tensor.untyped_storage().nbytes() // tensor.element_size()
