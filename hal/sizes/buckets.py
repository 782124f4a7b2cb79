"""A size bucket: the sizes that one program is compiled for, and how calls of other sizes are fitted to it."""

from __future__ import annotations

import functools
from dataclasses import replace
from typing import TYPE_CHECKING, Any, Callable, NamedTuple, Sequence

import torch
from torch import Tensor, nn

from hal.contract.request import LazyGraph, Request
from hal.frontend.domain import Values, evaluate, shapes_at, symbols_in
from hal.frontend.tensors import padded, resized
from hal.sizes.symbolic import SymbolicGraph
from hal.threads import on_threads

if TYPE_CHECKING:
    from hal.graph import Graph

_REMEMBERED = 256


class Bucket(NamedTuple):
    """One program's sizes. With `sizes` as None, the program takes any sizes."""

    symbolic: SymbolicGraph
    sizes: tuple[int, ...] | None
    """The size of each symbol."""
    padded: frozenset[str] = frozenset()
    rows: str | None = None
    """The symbol along which a larger call is split."""

    @property
    def values(self) -> dict[str, int]:
        """The size of each symbol; for a symbolic program, the example's."""
        return dict(zip(self.symbolic.example, self.sizes or self.symbolic.example.values()))

    def has_room_for(self, real: Values) -> bool:
        """Whether each tensor at these sizes, or its rows for one run, fits into its padded one."""
        own = self.values
        chunk = {**real, self.rows: min(real[self.rows], own[self.rows])} if self.rows else real
        try:
            return self.sizes is None or all(
                evaluate(size, chunk) <= evaluate(size, own) for size in self.symbolic.extents
            )
        except ArithmeticError:
            return False

    def graph(self) -> Graph:
        """What the backend compiles."""
        return self.symbolic.graph if self.sizes is None else self.symbolic.at(self.values, self.padded)

    def request(self, request: Request) -> Request:
        """The request for this bucket's program, from the request for a call that the bucket serves."""
        domain, values = self.symbolic.domain, self.values
        inputs = list(map(resized, request.inputs or (), domain.at(values)))
        if self.sizes is None:  # It also serves the frequent calls, whatever the first call was.
            return replace(request, inputs=tuple(inputs), symbolic_shapes=domain.shapes, runs_seldom=False)
        if not self.padded:
            return replace(request, inputs=tuple(inputs))
        graph = request.graph()
        lengths = graph.input_names[len(inputs) :]
        return replace(
            request,
            inputs=(*inputs, *_as_tensors(lengths, values)),
            input_names=(*request.input_names, *lengths),
            _module=_PaddedModule(request.model, graph),
            _graph=LazyGraph(lambda: graph, graph),
        )


class _PaddedModule(nn.Module):
    """`Request.module` for a padded graph, with the model's weights. A backend may copy, convert or pickle it."""

    def __init__(self, model: nn.Module, graph: Graph) -> None:
        super().__init__()
        self.model, self.training, self._graph = model, False, graph

    def forward(self, *inputs: Tensor) -> tuple[Tensor, ...]:
        return self.compute(inputs)

    def compute(self, inputs: Sequence[Tensor]) -> tuple[Tensor, ...]:
        results = self._graph.module(*(weight.read(self) for weight in self._graph.weights), *inputs)
        return tuple(result.clone() for result in results)


class _Chunk(NamedTuple):
    """One run of the program."""

    first_row: int
    inputs: list[tuple[int, ...]]
    """The inputs' shapes before padding."""
    lengths: list[Tensor]
    results: list[tuple[Any, ...]]


class Fitted:
    """Runs a bucket's program on inputs of any size that the bucket serves: it splits, pads, runs, cuts and joins.

    It copies on one thread, as OpenMP's workers would go on spinning on the cores that the program needs.
    """

    def __init__(self, bucket: Bucket, request: Request, run: Callable[[Sequence[Any]], Sequence[Any]]) -> None:
        symbolic, self._run = bucket.symbolic, run
        domain = symbolic.domain
        self._places = list(domain.places().values())
        self._shapes = domain.at(bucket.values)
        self._input_rows = [_dim_of(bucket.rows, shape) for shape in domain.shapes]
        self._result_rows = [_dim_of(bucket.rows, shape) for shape in symbolic.results]
        self._varying_inputs = [index for index, shape in enumerate(domain.shapes) if symbols_in(*shape)]
        self._varying_results = [index for index, shape in enumerate(symbolic.results) if symbols_in(*shape)]
        lengths = request.input_names[len(domain.shapes) :]
        self._chunks = functools.lru_cache(_REMEMBERED)(functools.partial(_chunks, bucket, lengths))

    def __call__(self, inputs: Sequence[Any]) -> Sequence[Any]:
        chunks = self._chunks(*[inputs[index].shape[dim] for index, dim in self._places])
        parts = [self._run_chunk(chunk, inputs) for chunk in chunks]
        results = parts[0]
        for index, dim in enumerate(self._result_rows):
            if dim is not None and len(parts) > 1:
                results[index] = on_threads(1, torch.cat, [part[index] for part in parts], dim)
        return results

    def _run_chunk(self, chunk: _Chunk, inputs: Sequence[Any]) -> list[Any]:
        arguments = list(inputs)
        for index in self._varying_inputs:
            real, dim = inputs[index], self._input_rows[index]
            if dim is not None:
                real = real.narrow(dim, chunk.first_row, chunk.inputs[index][dim])
            arguments[index] = on_threads(1, padded, real, self._shapes[index])
        results = list(self._run([*arguments, *chunk.lengths]))
        for index in self._varying_results:
            cut = results[index][tuple(map(slice, chunk.results[index]))]
            # A copy, since a view would keep the padding's memory.
            results[index] = on_threads(1, cut.clone) if cut.shape != results[index].shape else results[index]
        return results


def _chunks(bucket: Bucket, lengths: Sequence[str], *sizes: int) -> list[_Chunk]:
    symbolic = bucket.symbolic
    whole = dict(zip(symbolic.example, sizes))
    total, step = (whole[bucket.rows], bucket.values[bucket.rows]) if bucket.rows else (1, 1)

    @functools.lru_cache(maxsize=None)
    def parts(rows: int) -> tuple[Any, ...]:
        values = {**whole, bucket.rows: rows} if bucket.rows else whole
        return symbolic.domain.at(values), _as_tensors(lengths, values), shapes_at(symbolic.results, values)

    return [_Chunk(first, *parts(min(step, total - first))) for first in range(0, total, step)]


def _as_tensors(lengths: Sequence[str], values: Values) -> list[Tensor]:
    with torch.inference_mode(False):
        return [torch.tensor(evaluate(length, values), dtype=torch.int64, device="cpu") for length in lengths]


def _dim_of(symbol: str | None, shape: Sequence[Any]) -> int | None:
    return next((dim for dim, size in enumerate(shape) if symbol in symbols_in(size)), None)
