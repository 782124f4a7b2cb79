"""Compiling what a backend can of a graph, and running the rest in PyTorch."""

from __future__ import annotations

import json
from contextlib import ExitStack
from dataclasses import replace
from typing import Any, Callable, Mapping, Sequence

import torch
from torch import Tensor, fx
from torch._prims_common import is_non_overlapping_and_dense_or_false

from hal.contract.executable import Executable
from hal.contract.request import Request
from hal.errors import UnsupportedOperatorError, eager_errors
from hal.graph.operators import describe
from hal.graph.partitioning import Piece, computing, partition
from hal.graph.running import evaluate, evaluate_all, request_for
from hal.model.calls import plain

_UNSUPPORTED = "unsupported.json"


class Partitioned(Executable):
    """Compiled pieces, with PyTorch's operators between them."""

    def __init__(self, request: Request, unsupported: set[str], make: Callable[[Piece], tuple[Executable, Request]]):
        self._graph = graph = request.graph()
        self._steps = steps = partition(graph, unsupported)
        self._unsupported = sorted(unsupported)
        self._arguments = graph.module.graph.find_nodes(op="placeholder")
        results: Any = graph.module.graph.output_node().args[0]
        self._results: Sequence[fx.Node] = results
        self.pieces: dict[Piece, tuple[Executable, Request]] = {}
        outside = computing([step for step in steps if isinstance(step, fx.Node)])
        self.operators = list(dict.fromkeys(describe(node).name for node in outside))
        self.compiled_share = 1 - len(outside) / max(len(computing(list(graph.module.graph.nodes))), 1)
        self._places = {step: str(describe(step)) for step in steps if isinstance(step, fx.Node)}
        self._take_weights(request)
        last_use = {node: step for step in steps for node in _inputs(step) if node not in self._results}
        self._finished = {step: [node for node in _inputs(step) if last_use.get(node) is step] for step in steps}
        with ExitStack() as undo:
            undo.callback(self.close)
            for piece in (step for step in steps if isinstance(step, Piece)):
                self.pieces[piece] = make(piece)
            undo.pop_all()

    def run(self, inputs: Sequence[Tensor]) -> Sequence[Tensor]:
        values: dict[fx.Node, Any] = {**self._weights, **dict(zip(self._arguments[len(self._graph.weights) :], inputs))}
        given = {_memory(tensor) for tensor in values.values()}
        with torch.no_grad():
            for step in self._steps:
                if isinstance(step, Piece):
                    results = self.pieces[step][0].run([plain(values[node]) for node in step.inputs])
                    values.update({node: _laid_out(r, node.meta["val"]) for node, r in zip(step.outputs, results)})
                else:
                    with eager_errors(self._places[step]):
                        values[step] = evaluate(self._graph, step, values)
                for node in self._finished[step]:
                    del values[node]
        return [values[node].clone() if _memory(values[node]) in given else values[node] for node in self._results]

    def refresh(self, request: Request) -> bool:
        self._take_weights(request)
        renewed = {"model": request.model, "shared": request.shared, "_module": request.module}
        self.pieces = {piece: (code, replace(old, **renewed)) for piece, (code, old) in self.pieces.items()}  # type: ignore[arg-type]
        return all(executable.refresh(own) for executable, own in self.pieces.values())

    def ir(self, request: Request, stage: str) -> str | None:
        """The pieces in running order, with the separator that `--split-input-file` of MLIR's tools reads."""
        texts = [executable.ir(own, stage) for executable, own in self.pieces.values()]
        return None if None in texts else "// -----\n".join(map(str, texts))

    def save(self) -> dict[str, bytes]:
        pieces = {_prefix(piece): executable.save() for piece, (executable, _) in self.pieces.items()}
        files = {prefix + name: content for prefix, own in pieces.items() for name, content in own.items()}
        return {**files, _UNSUPPORTED: json.dumps(self._unsupported).encode()} if all(pieces.values()) else {}

    def close(self) -> None:
        for executable, _ in self.pieces.values():
            executable.close()

    def _take_weights(self, request: Request) -> None:
        needed = {*self._results, *(node for step in self._steps for node in _inputs(step))}
        weights = {}
        for node, weight in zip(self._arguments, self._graph.weights):
            key = (Partitioned, weight.name if weight.constant is None else weight)
            if node in needed and key not in request.shared:
                request.shared[key] = weight.read(request.module).clone()
            weights.update({node: request.shared[key]} if node in needed else {})
        self._weights = weights


def compile_partitioned(
    request: Request, refusal: UnsupportedOperatorError, compile: Callable[[Request], Executable]
) -> Partitioned:
    """Leave the refused nodes to PyTorch, and any more that the backend refuses in the pieces."""
    graph = request.graph()
    examples = evaluate_all(graph, request, request.inputs or ())
    unsupported: set[str] = set()

    def make(piece: Piece) -> tuple[Executable, Request]:
        own = request_for(piece, request, [examples[node] for node in piece.inputs])
        return compile(own), own

    while True:
        refused = {operator.node for operator in refusal.operators} & {node.name for node in examples}
        if refused <= unsupported:
            raise refusal
        unsupported |= refused
        try:
            return Partitioned(request, unsupported, make)
        except UnsupportedOperatorError as error:
            refusal = error


def load_partitioned(
    request: Request, files: Mapping[str, bytes], load: Callable[[Request, Mapping[str, bytes]], Executable]
) -> Partitioned:
    """The inverse of `Partitioned.save`."""

    def make(piece: Piece) -> tuple[Executable, Request]:
        examples = [node.meta["val"] for node in piece.inputs]
        own = request_for(piece, request, [torch.zeros(like.shape, dtype=like.dtype) for like in examples])
        prefix = _prefix(piece)
        return load(own, {name[len(prefix) :]: data for name, data in files.items() if name.startswith(prefix)}), own

    return Partitioned(request, set(json.loads(files[_UNSUPPORTED])), make)


def _prefix(piece: Piece) -> str:
    return f"{piece.graph.stored.fingerprint[:16]}."


def _inputs(step: Piece | fx.Node) -> Sequence[fx.Node]:
    return step.inputs if isinstance(step, Piece) else step.all_input_nodes


def _memory(tensor: Tensor) -> int:
    return tensor.untyped_storage().data_ptr() if tensor.layout == torch.strided else id(tensor)


def _laid_out(tensor: Tensor, example: Tensor) -> Tensor:
    """With the strides and device that the rest of the graph was traced for."""
    if tensor.stride() == example.stride() or not is_non_overlapping_and_dense_or_false(example):
        return tensor.to(example.device)
    return torch.empty_strided(tensor.shape, example.stride(), dtype=tensor.dtype, device=example.device).copy_(tensor)
