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
from hal.frontend.tensors import Strides, laid_out, plain, storage_of, strides_of
from hal.graph.arithmetic import arithmetic
from hal.graph.graph import Graph
from hal.graph.nodes import computing, describe, takes_default_dtype
from hal.graph.pieces.partitioning import Piece, evaluate_all, partition, request_for

_UNSUPPORTED = "unsupported.json"


class Partitioned(Executable):
    """Compiled pieces, with PyTorch's operators between them."""

    shares: tuple[list[str], float, float]
    """The names of the operators that PyTorch runs, the compiled share of operators, and that of the arithmetic."""

    def __init__(self, request: Request, unsupported: set[str], make: Callable[[Piece], tuple[Executable, Request]]):
        self._graph = request.graph()
        self._devices = [tensor.device for tensor in request.inputs or ()]
        self._unsupported = sorted(unsupported)
        self.steps = partition(self._graph, unsupported)
        self._module = _joined(self._graph, self.steps)
        self._take_weights(request)
        self.pieces: dict[Piece, tuple[Executable, Request]] = {}
        with ExitStack() as undo:
            undo.callback(self.close)
            for piece in (step for step in self.steps if isinstance(step, Piece)):
                self.pieces[piece] = make(piece)
            undo.pop_all()

    def run(self, inputs: Sequence[Tensor]) -> Sequence[Tensor]:
        inputs = [tensor.to(device) for tensor, device in zip(inputs, self._devices)]
        given = {storage_of(tensor) for tensor in (*self._weights, *inputs) if tensor is not None}
        with torch.no_grad():
            results = _Interpreter(self._module, self.pieces).run(*self._weights, *inputs)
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
        """Copy the weights that PyTorch's operators use. A weight that only the pieces use is None."""
        self._weights = []
        for node, weight in zip(self._module.graph.nodes, self._graph.weights):
            key = (Partitioned, weight.name if weight.constant is None else weight)
            if node.users and key not in request.shared:
                request.shared[key] = weight.read(request.module).clone()
            self._weights.append(request.shared[key] if node.users else None)


def _joined(graph: Graph, steps: Sequence[Piece | fx.Node]) -> fx.GraphModule:
    """The graph with one node in the place of each piece."""
    joined, copies = fx.Graph(), dict[fx.Node, fx.Node]()
    for step in (*graph.arguments, *steps, graph.module.graph.output_node()):
        if isinstance(step, Piece):
            node = joined.call_function(tuple, tuple(copies[node] for node in step.inputs))
            node.meta["piece"] = step
            for index, output in enumerate(step.outputs):
                copies[output] = joined.call_function(operator.getitem, (node, index))
        else:
            copies[step] = joined.node_copy(step, copies.__getitem__)
            copies[step].meta.update(where=str(describe(step)), cast=takes_default_dtype(step))
    return fx.GraphModule(graph.module, joined)


class _Interpreter(fx.Interpreter):
    """Runs one call of the graph that `_joined` makes: pieces by their executables, and the rest in PyTorch."""

    def __init__(self, module: fx.GraphModule, pieces: Mapping[Piece, tuple[Executable, Request]]) -> None:
        super().__init__(module)
        self.extra_traceback = False
        self._pieces = pieces

    def run_node(self, node: fx.Node) -> Any:
        piece = node.meta.get("piece")
        if piece is None:
            with eager_errors(node.meta.get("where", "")):
                value = super().run_node(node)
            return value.to(node.meta["val"].dtype) if node.meta.get("cast") else value
        results = self._pieces[piece][0].run([plain(tensor) for tensor in self.fetch_args_kwargs_from_env(node)[0]])
        # Give each result the device and the memory format that the rest of the graph was traced for.
        examples = [output.meta["val"] for output in piece.outputs]
        return [laid_out(result.to(like.device), _dense_strides(like)) for result, like in zip(results, examples)]


def _dense_strides(example: Tensor) -> Strides | None:
    """The example's order of dimensions in memory; None if it is contiguous, has gaps or is expanded."""
    strides = strides_of(example)
    return None if strides is None or strides.gaps or strides.expanded else strides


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
