"""Finding the first operator at which a backend goes wrong or crashes, and writing a folder that reproduces it."""

from __future__ import annotations

import bisect
import copy
import json
import operator
import os
import platform
import shlex
import shutil
import tempfile
import textwrap
from importlib import metadata
from pathlib import Path
from typing import Any, Callable, NamedTuple, Sequence

import torch
from safetensors.torch import save_file
from torch import Tensor, fx

from hal.contract.executable import Executable
from hal.contract.request import Request
from hal.errors import CompileTimeoutError, HalError, UnsupportedOperatorError
from hal.frontend.tensors import plain
from hal.graph.editing import ancestors
from hal.graph.nodes import computing, is_static_tensor
from hal.graph.pieces.partitioning import Piece, evaluate_all, extract, request_for
from hal.verify.ties import settle
from hal.verify.tolerance import TOLERANCES, Difference, coarsest, compare

_COMMAND = "hal compile model.py:Model --config hal.json --input inputs.safetensors"
_HEADER = """from math import inf, nan
import math
import operator

import torch
from torch import device


class Model(torch.nn.Module):
"""


class Fault(NamedTuple):
    """The first node that fails, a short failing piece that ends with that node, and the piece's weights and inputs."""

    node: fx.Node
    piece: Piece
    arguments: list[Tensor]


def find_fault(
    request: Request, samples: Sequence[Sequence[Tensor]], compile: Callable[[Request], Executable]
) -> Fault | None:
    """Bisect over the graph's prefixes, on the first of `samples` for which the whole graph fails."""
    graph = request.graph()
    nodes = [node for node in graph.module.graph.nodes if node.op == "call_function"]
    ends = computing(nodes)

    def piece_of(start: int, end: int) -> Piece:
        span = nodes[nodes.index(ends[start]) if start else 0 : nodes.index(ends[end]) + 1]
        chosen = {*span, *(user for node in span for user in node.users if user.target is operator.getitem)}

        def is_input(node: fx.Node) -> bool:
            """Only tensors can be passed in, so the piece must compute any other operand itself."""
            return node not in chosen and is_static_tensor(node)

        return extract(graph, [node for node in ancestors(chosen, stop=is_input) if not is_input(node)])

    for inputs in samples if ends else ():
        values = evaluate_all(request, inputs)

        def fails(start: int, end: int, values: dict[fx.Node, Any] = values) -> bool:
            return _fails(piece_of(start, end), request, values, compile)

        if not fails(0, len(ends) - 1):
            continue
        end = bisect.bisect_left(range(len(ends) - 1), True, key=lambda end: fails(0, end))
        starts = (max(end + 1 - 2**power, 0) for power in range(len(ends).bit_length() + 1))
        piece = piece_of(next(start for start in starts if start == 0 or fails(start, end)), end)
        return Fault(ends[end], piece, _arguments(piece, request, values))
    return None


def _arguments(piece: Piece, request: Request, values: dict[fx.Node, Any]) -> list[Tensor]:
    weights = [weight.read(request.module) for weight in piece.graph.weights]
    return [*weights, *(plain(values[node]) for node in piece.inputs)]


def _fails(
    piece: Piece, request: Request, values: dict[fx.Node, Any], compile: Callable[[Request], Executable]
) -> bool:
    """Whether the piece, compiled by itself, crashes or differs from eager's `values`."""
    piece_request = request_for(piece, request, [values[node] for node in piece.inputs])
    try:
        executable = compile(piece_request)
    except CompileTimeoutError:  # The bisection's time is up, which says nothing of this piece.
        raise
    except HalError as error:
        return not isinstance(error, UnsupportedOperatorError)
    try:
        results = executable.run(piece_request.inputs or ())
    except Exception:
        return True
    finally:
        executable.close()
    expected = [values[node] for node in piece.outputs]
    if [(tensor.shape, tensor.dtype) for tensor in results] != [(tensor.shape, tensor.dtype) for tensor in expected]:
        return True
    config = request.config
    rtol = TOLERANCES[coarsest(values[node].dtype for node in piece.nodes if is_static_tensor(node))]

    def difference(got: Tensor, want: Tensor) -> Difference:
        return compare(got, want, rtol if config.rtol is None else config.rtol, config.atol)

    if not any(difference(a, b).wrong for a, b in zip(results, expected)):
        return False
    arguments = _arguments(piece, request, values)
    # A result may differ only because a near tie, as in a top-k, was settled the other way.
    settled = settle(lambda: piece.graph.module(*arguments), results, difference)
    return settled is None or any(difference(a, b).wrong for a, b in zip(settled.actual, settled.expected))


def write_reproducer(fault: Fault, request: Request) -> str:
    """Write a new folder under HAL_DEBUG_DIR, or else the current folder. Returns the command that runs it."""
    parent = Path(os.environ.get("HAL_DEBUG_DIR") or ".").resolve()
    parent.mkdir(parents=True, exist_ok=True)
    folder = Path(tempfile.mkdtemp(prefix="hal-debug-", dir=parent))
    try:
        graph = copy.deepcopy(fault.piece.graph.module.graph)
        names = [f"input_{number}" for number in range(len(fault.arguments))]
        for node, name in zip(graph.find_nodes(op="placeholder"), names):  # Their own names come from the user's model.
            node.name = node.target = name
        source = graph.python_code("self").src
        (folder / "model.py").write_text(_HEADER + textwrap.indent(source[source.index("def forward") :], "    "))
        tensors = [tensor.cpu().clone(memory_format=torch.contiguous_format) for tensor in fault.arguments]
        save_file(dict(zip(names, tensors)), str(folder / "inputs.safetensors"))
        config = request.config.model_dump(include={"backend", "device", "options", "rtol", "atol", "timeout"})
        (folder / "hal.json").write_text(json.dumps({**config, "route": request.route}, indent=2, default=str))
        packages = {str(package.name): package.version for package in metadata.distributions()}
        versions = {
            "python": platform.python_version(),
            "platform": platform.platform(),
            **dict(sorted(packages.items())),
        }
        (folder / "versions.json").write_text(json.dumps(versions, indent=2))
        (folder / "reproduce.sh").write_text(f'#!/bin/sh\ncd "$(dirname "$0")" && exec {_COMMAND}\n')
        (folder / "reproduce.sh").chmod(0o755)
    except BaseException:
        shutil.rmtree(folder, ignore_errors=True)
        raise
    return f"sh {shlex.quote(str(folder / 'reproduce.sh'))}"
