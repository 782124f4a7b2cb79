"""Compiling what a backend can of a graph, and running the rest in PyTorch."""

from __future__ import annotations

import json
import operator
from contextlib import ExitStack
from dataclasses import replace
from typing import Any, Callable, Mapping, Sequence

import torch
from torch import Tensor, fx

from hal.contract.executable import Executable
from hal.contract.request import Request
from hal.errors import UnsupportedOperatorError, eager_errors
from hal.frontend.tensors import laid_out, plain, storage_of, strides_of
from hal.graph.arithmetic import arithmetic
from hal.graph.nodes import computing, describe, example_of, takes_default_dtype
from hal.graph.pieces.partitioning import Piece, evaluate_all, partition, request_for

_UNSUPPORTED = "unsupported.json"


class Partitioned(Executable):
    """Compiled pieces, with PyTorch's operators between them."""

    shares: tuple[list[str], float, float]
    """The names of the operators that PyTorch runs, the compiled share of operators, and that of the arithmetic."""

    def __init__(self, request: Request, unsupported: set[str], make: Callable[[Piece], tuple[Executable, Request]]):
        self._graph = request.graph()
        self._inputs = self._graph.arguments[len(self._graph.weights) :]
        self._devices = [tensor.device for tensor in request.inputs or ()]
        self._unsupported = sorted(unsupported)
        self.steps = partition(self._graph, unsupported)
        self._output = self._graph.module.graph.output_node()
        self._last_user = {node: step for step in (*self.steps, self._output) for node in _operands(step)}
        self._places = {step: str(describe(step)) for step in self.steps if isinstance(step, fx.Node)}
        self._casts = set(filter(takes_default_dtype, self._places))
        self._take_weights(request)
        self.pieces: dict[Piece, tuple[Executable, Request]] = {}
        with ExitStack() as undo:
            undo.callback(self.close)
            for piece in (step for step in self.steps if isinstance(step, Piece)):
                self.pieces[piece] = make(piece)
            undo.pop_all()

    def run(self, inputs: Sequence[Tensor]) -> Sequence[Tensor]:
        inputs = [tensor.to(device) for tensor, device in zip(inputs, self._devices)]
        values = {**self._weights, **dict(zip(self._inputs, inputs))}
        given = set(map(storage_of, values.values()))
        with torch.no_grad():
            for step in self.steps:
                values.update(self._run_step(step, values))
                for node in (node for node in _operands(step) if self._last_user[node] is step):
                    del values[node]
        results: Any = fx.node.map_arg(self._output.args[0], values.__getitem__)
        return [result.clone() if storage_of(result) in given else result for result in results]

    def refresh(self, request: Request) -> bool:
        self._take_weights(request)
        renewed = {"model": request.model, "shared": request.shared, "_module": request.module}
        self.pieces = {piece: (code, replace(old, **renewed)) for piece, (code, old) in self.pieces.items()}  # type: ignore[arg-type]
        return all(executable.refresh(piece_request) for executable, piece_request in self.pieces.values())

    def ir(self, request: Request, stage: str) -> str | None:
        """The pieces in running order, with the separator that `--split-input-file` of MLIR's tools reads."""
        texts = [executable.ir(piece_request, stage) for executable, piece_request in self.pieces.values()]
        return None if None in texts else "// -----\n".join(map(str, texts))

    def save(self) -> dict[str, bytes]:
        pieces = {_prefix(piece): executable.save() for piece, (executable, _) in self.pieces.items()}
        files = {prefix + name: content for prefix, saved in pieces.items() for name, content in saved.items()}
        return {**files, _UNSUPPORTED: json.dumps(self._unsupported).encode()} if all(pieces.values()) else {}

    def close(self) -> None:
        for executable, _ in self.pieces.values():
            executable.close()

    def _take_weights(self, request: Request) -> None:
        """Copy the weights that PyTorch's operators use. The pieces have their own."""
        self._weights: dict[fx.Node, Tensor] = {}
        for node, weight in zip(self._graph.arguments, self._graph.weights):
            if node in self._last_user:
                key = (Partitioned, weight.name if weight.constant is None else weight)
                if key not in request.shared:
                    request.shared[key] = weight.read(request.module).clone()
                self._weights[node] = request.shared[key]

    def _run_step(self, step: Any, values: Mapping[fx.Node, Any]) -> dict[fx.Node, Any]:
        """The values that a step makes: a piece by its executable, and a node in PyTorch."""
        if isinstance(step, Piece):
            results = self.pieces[step][0].run([plain(values[node]) for node in step.inputs])
            return {node: _as_traced(result, example_of(node)) for node, result in zip(step.outputs, results)}
        if step.op == "get_attr":
            return {step: operator.attrgetter(step.target)(self._graph.module)}
        args, kwargs = fx.node.map_arg((step.args, step.kwargs), values.__getitem__)
        with eager_errors(self._places[step]):
            value = step.target(*args, **kwargs)
        return {step: value.to(example_of(step).dtype) if step in self._casts else value}


def _operands(step: Piece | fx.Node) -> Sequence[fx.Node]:
    return step.inputs if isinstance(step, Piece) else step.all_input_nodes


def _as_traced(result: Tensor, example: Tensor) -> Tensor:
    """A piece's result, with the device and the order in memory that the rest of the graph was traced for."""
    strides = strides_of(example)
    is_dense = strides is not None and not (strides.gaps or strides.expanded)
    return laid_out(result.to(example.device), strides if is_dense else None)


def compile_partitioned(
    request: Request, refusal: UnsupportedOperatorError, compile: Callable[[Request], Executable]
) -> Partitioned:
    """Leave the refused nodes to PyTorch, and any more that the backend refuses in the pieces."""
    graph = request.graph()
    examples = evaluate_all(request, request.inputs or ())
    unsupported: set[str] = set()

    def make(piece: Piece) -> tuple[Executable, Request]:
        piece_request = request_for(piece, request, [examples[node] for node in piece.inputs])
        return compile(piece_request), piece_request

    while True:
        refused = {operator.node for operator in refusal.operators} & {node.name for node in examples}
        if refused <= unsupported:
            raise refusal
        unsupported |= refused
        try:
            partitioned = Partitioned(request, unsupported, make)
        except UnsupportedOperatorError as error:
            refusal = error
            continue
        work = {node: arithmetic(node, examples) for node in computing(graph.module.graph.nodes)}
        outside = [step for step in partitioned.steps if isinstance(step, fx.Node) and step in work]
        partitioned.shares = (
            list(dict.fromkeys(describe(node).name for node in outside)),
            1 - len(outside) / max(len(work), 1),
            1 - sum(work[node] for node in outside) / max(sum(work.values()), 1),
        )
        return partitioned


def load_partitioned(
    request: Request, files: Mapping[str, bytes], load: Callable[[Request, Mapping[str, bytes]], Executable]
) -> Partitioned:
    """The inverse of `Partitioned.save`."""

    def make(piece: Piece) -> tuple[Executable, Request]:
        examples = [node.meta["val"] for node in piece.inputs]
        piece_request = request_for(piece, request, [torch.zeros(like.shape, dtype=like.dtype) for like in examples])
        prefix = _prefix(piece)
        piece_files = {name.removeprefix(prefix): data for name, data in files.items() if name.startswith(prefix)}
        return load(piece_request, piece_files), piece_request

    return Partitioned(request, set(json.loads(files[_UNSUPPORTED])), make)


def _prefix(piece: Piece) -> str:
    return f"{piece.graph.stored.fingerprint[:16]}."
