"""Running eager PyTorch with other tie-breaks, wherever an operator may pick any of several equal values.

A backend's own tie-breaks are found in its results, by following the operator's outputs through views and copies.
"""

from __future__ import annotations

from typing import Any, Mapping, NamedTuple, Sequence

import torch
from torch import Tensor

from hal._torch.eager import OperatorMode, arguments_of, storage_identity, tree_flatten, tree_map
from hal._torch.tracing import is_tracing
from hal.frontend.tensors import find_leaves

_COPYING = ("clone", "_to_copy", "copy")
_REARRANGING = ("cat", "stack", "flip", "roll", "repeat", "slice_scatter", "select_scatter")
_SELECTING = ("sort", "argsort", "topk", "kthvalue", "median", "nanmedian", "mode")
_WRITING = ("scatter", "index_put", "_index_put_impl", "_unsafe_index_put", "index_copy", "put")
_OPEN = -1
"""Marks a position for which no element has been chosen yet."""
_CALL_COST = 2**12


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
        tensors = find_leaves(args)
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


class Choices(OperatorMode):
    """Breaks ties only in valid ways: as the `hints` say where they are valid, and otherwise by the `trial`'s number.

    A *group* is a set of tied elements. Trial 0 takes a group's first member, and trial 1 its last. Later odd trials
    pick at random, and even trials rotate the group, so that each member comes to each position.
    """

    def __init__(self, trial: int, hints: Mapping[Site, Hint], origins: Origins | None = None) -> None:
        super().__init__()
        self._trial, self._hints, self._origins = trial, hints, origins
        self._generator = torch.Generator().manual_seed(trial)
        self._count = 0
        self.equals = 1
        """The size of the largest group that was chosen from without a hint. 1 means that nothing was tied."""
        self.cost = _CALL_COST
        """An estimate of the run's work, in elements."""

    def call(self, op: Any, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
        result = op(*args, **kwargs)
        if is_tracing():
            return result
        name = getattr(op, "__name__", "").partition(".")[0].rstrip("_")
        outputs = [each for each in (result if isinstance(result, tuple) else [result]) if isinstance(each, Tensor)]
        self.cost += _CALL_COST + sum(output.numel() for output in outputs)
        if self._origins is not None:
            self._origins.follow(name, op, args, kwargs, result)
        if name in (*_SELECTING, *_WRITING) and outputs and outputs[0].numel() and args[0].numel():
            given = {key: value for key, value, _ in arguments_of(op, args, kwargs)}
            if name in _WRITING and not (given.get("accumulate") or given.get("reduce") or "value" in given):
                self._write(name, given, result)
            elif name in _SELECTING and (len(outputs) == 2 or name == "argsort") and not given.get("stable"):
                self._select(given, outputs)
        return result

    def _select(self, given: Mapping[str, Any], outputs: Sequence[Tensor]) -> None:
        """Break the ties of a sort, a top k or the like again, in its `outputs`. The last output holds the indices."""
        source, dim = torch.atleast_1d(given["self"].detach().cpu()), -1 if given["dim"] is None else given["dim"]
        shape = source.movedim(dim, -1).shape
        count, length = source.numel() // shape[-1], shape[-1]

        def by_row(tensor: Tensor) -> Tensor:
            tensor = tensor.unsqueeze(dim) if 0 < tensor.dim() < source.dim() else tensor
            return tensor.cpu().reshape(tensor.shape or 1).movedim(dim, -1).reshape(count, -1)

        rows = by_row(source)
        groups, offsets = _groups(rows), torch.arange(count)[:, None] * length
        hints = [Hint(*map(by_row, self._hint(output, length))) for output in outputs]
        indices, known = hints[-1]
        hinted = torch.where(known & (indices >= 0) & (indices < length), indices + offsets, _OPEN).flatten()
        hinted[_ranks(hinted) > 0] = _OPEN
        wanted = groups[by_row(outputs[-1]) + offsets]
        if given.get("sorted") is False:
            wanted = self._order(wanted, groups, hinted, hints, given["largest"] is not False)
        wanted = wanted.flatten()
        hinted[groups[hinted] != wanted] = _OPEN
        chosen = self._complete(hinted, known.flatten(), wanted, groups, self._trial).view(count, -1) - offsets
        for output, new in zip(reversed(outputs), (chosen, rows.gather(1, chosen))):
            output.detach().copy_(new.view(*shape[:-1], -1).movedim(-1, dim).reshape(output.shape))

    def _order(self, wanted: Tensor, groups: Tensor, hinted: Tensor, hints: Sequence[Hint], largest: bool) -> Tensor:
        """For `topk(sorted=False)`: the group that each position of the result takes its element from."""
        values, indices = hints
        if values.known.all() and not indices.known.all():
            return wanted.sort().values.gather(1, values.values.argsort().argsort())
        ordered = wanted.sort(descending=largest).values.flatten()
        places = torch.full_like(hinted, _OPEN)
        self._deal(places, hinted != _OPEN, groups[hinted], ordered, 0)
        rows = torch.arange(len(ordered)) // wanted.shape[1]
        # Sorted is the likeliest order, whichever end of a group a backend starts from.
        return ordered[self._complete(places, indices.known.flatten(), rows, rows, self._trial * (self._trial > 1))]

    def _write(self, name: str, given: Mapping[str, Any], result: Tensor) -> None:
        """Where a scatter or the like writes several values to one element, choose the write that wins."""
        targets, values = _writes(name, given)
        places, groups = targets.unique(return_inverse=True)
        backends, known = (each.flatten()[places] for each in self._hint(result, 2))
        if len(places) == len(targets):
            return
        wide = torch.promote_types(values.dtype, torch.float64)
        distances = (values.to(wide) - backends[groups].to(wide)).abs()
        nearest = distances.masked_fill(_equal(values, backends[groups]), -1).argsort()
        nearest = nearest[_ranks(groups[nearest]) == 0]
        hinted = torch.where(known, nearest[groups[nearest].argsort()], _OPEN)
        winners = self._complete(hinted, known, torch.arange(len(places)), groups, self._trial)
        result.detach().put_(places.to(result.device), values[winners].to(result.device))

    def _hint(self, output: Tensor, length: int) -> Hint:
        """The backend's values for the next output that depends on a tie-break."""
        site, self._count = Site(self._count, output.shape), self._count + 1
        if self._origins is not None:
            self._origins.start(site, output, length)
        return self._hints.get(site) or Hint.blank(output)

    def _complete(self, chosen: Tensor, known: Tensor, wanted: Tensor, groups: Tensor, trial: int) -> Tensor:
        """Fill the open positions. Where a hint was invalid, every trial chooses alike, so that the fault shows."""
        self._deal(chosen, known & (chosen == _OPEN), wanted, groups, 0)
        self.equals = max(self.equals, self._deal(chosen, chosen == _OPEN, wanted, groups, trial))
        return chosen

    def _deal(self, chosen: Tensor, places: Tensor, wanted: Tensor, groups: Tensor, trial: int) -> int:
        """Give each of the `places` an unused member of its `wanted` group. Returns the largest group's size."""
        unused = torch.ones_like(groups, dtype=torch.bool).index_fill(0, chosen[chosen != _OPEN], False)
        members, wanted = unused.nonzero().flatten(), wanted[places]
        if not len(wanted):
            return 0
        self.cost += 2**5 * (_CALL_COST + len(members))
        if trial % 2:
            members = members[torch.randperm(len(members), generator=self._generator)] if trial > 1 else members.flip(0)
        ordered, order = groups[members].sort(stable=True)
        starts, ranks = torch.searchsorted(ordered, wanted), _ranks(wanted)
        sizes = torch.searchsorted(ordered, wanted, right=True) - starts
        picks = (starts + (ranks + trial // 2) % sizes.clamp(min=1)).clamp(max=len(members) - 1)
        chosen[places] = torch.where(ranks < sizes, members[order[picks]], _OPEN)
        return int(sizes.max())


def _writes(name: str, given: Mapping[str, Any]) -> tuple[Tensor, Tensor]:
    """Each write's index in the flattened tensor, and its value."""
    tensor = given["self"]
    places = torch.arange(tensor.numel(), device=tensor.device).view(tensor.shape)
    if name == "scatter":
        targets = places.gather(given["dim"], given["index"])
        values = torch.atleast_1d(given["src"])[tuple(map(slice, torch.atleast_1d(targets).shape))]
    elif name == "index_copy":
        targets, values = places.index_select(given["dim"], given["index"]), given["source"]
    elif name == "put":
        targets, values = places.take(given["index"]), given["source"]
    else:
        targets = places[tuple(slice(None) if index is None else index for index in given["indices"])]
        values = torch.broadcast_tensors(given["values"], targets)[0]
    return targets.flatten().cpu(), values.detach().flatten().cpu()


def _equal(first: Tensor, second: Tensor) -> Tensor:
    return (first == second) | (first.isnan() & second.isnan())


def _groups(rows: Tensor) -> Tensor:
    """Each element's group, flattened: equal values in one row share a number, and larger values get larger ones."""
    ordered, order = rows.sort()
    starts = torch.ones_like(order)
    starts[:, 1:] = ~_equal(ordered[:, 1:], ordered[:, :-1])
    return torch.empty_like(order).scatter(1, order, starts.flatten().cumsum(0).view(order.shape)).flatten()


def _ranks(keys: Tensor) -> Tensor:
    """For each element, how many earlier elements have the same key."""
    ordered, order = keys.sort(stable=True)
    return torch.empty_like(order).scatter(0, order, torch.arange(len(keys)) - torch.searchsorted(ordered, ordered))
