"""A compiled program with its weights."""

from __future__ import annotations

import json
from typing import Any, Sequence

import torch
from torch import Tensor

from hal import InputError
from hal.graph import describe
from hal.plugin import Executable, IndexRangeError, Request, Workspace
from hal_mhlo import mlir
from hal_mhlo.lowering.interpreter import Lowered
from hal_mhlo.lowering.tracing import carried, uncarried
from hal_mhlo.options import Route
from hal_mhlo.runtimes.runtime import Runtime


class MhloExecutable(Executable):
    """It keeps no graph: only what a call needs, and the text of each stage."""

    def __init__(
        self, request: Request, route: Route, lowered: Lowered, texts: dict[str, str], runtime: Runtime | None
    ) -> None:
        """`runtime` is None if every result is empty."""
        self._route = route
        self._texts = texts
        self._timeout = request.timeout
        self._runtime = runtime
        self._weights = lowered.weights
        self._inputs = lowered.inputs
        self._draws = lowered.draws
        self._results = lowered.results
        self._direct = all(result.numel() and carried(result) is result for result in lowered.results)
        self._guards = [(g.message, g.is_index, str(describe(g.place)) if g.place else "") for g in lowered.guards]
        self._header = _header(lowered, request.input_names)
        self._constants = [self._upload(constant) for constant in lowered.constants]
        self.refresh(request)

    def run(self, inputs: Sequence[Tensor]) -> Sequence[Tensor]:
        runtime, results = self._runtime, []
        if runtime is not None:
            fresh = [inputs[index] for index in self._inputs] + [draw().contiguous() for draw in self._draws]
            results = runtime.execute(self._resident + [runtime.upload(carried(tensor)) for tensor in fresh])
        if self._guards:
            self._enforce(results.pop().tolist())
        if self._direct:
            return results
        computed = iter(results)
        return [
            uncarried(next(computed), like.dtype) if like.numel() else torch.empty(like.shape, dtype=like.dtype)
            for like in self._results
        ]

    def refresh(self, request: Request) -> bool:
        buffers: list[Any] = []
        for weight in self._weights:
            # Constants are named by their order in one graph, so other variants' names mean other things.
            key = (self._route.runtime, weight.name if weight.constant is None else weight)
            buffer = request.shared.get(key) or [self._upload(weight.read(request.module))]
            if weight.constant is None and self._runtime is not None:
                request.shared[key] = buffer
            buffers += buffer
        self._resident = buffers + self._constants
        return True

    def ir(self, stage: str) -> str:
        with Workspace(self._timeout) as workspace:
            name = "stablehlo" if stage == "mhlo" else stage
            return self._header + mlir.text_at(name, self._texts, self._route, workspace)

    def close(self) -> None:
        self._runtime, self._resident, self._constants = None, [], []

    def _upload(self, tensor: Tensor) -> Any:
        """A copy, so that the program's weights change only all at once, and lie aligned."""
        if self._runtime is None:
            return None
        copy = tensor.resolve_conj().to("cpu", memory_format=torch.contiguous_format, copy=True)
        return self._runtime.upload(carried(copy))

    def _enforce(self, flags: list[int]) -> None:
        if not all(flags):
            message, is_index, place = self._guards[flags.index(0)]
            raise (IndexRangeError if is_index else InputError)(
                message,
                notes=[place] if place else [],
                help="check the inputs' values: eager PyTorch refuses them too",
            )


def result_kinds(lowered: Lowered) -> list[Tensor]:
    """A meta tensor for each result of the program itself."""
    flags = torch.empty(len(lowered.guards), dtype=torch.int32, device="meta")
    return [carried(like) for like in (*lowered.results, flags) if like.numel()]


def _header(lowered: Lowered, input_names: Sequence[str]) -> str:
    """Comments that name the arguments. Names are quoted, as they are the user's text."""
    roles = [f"weight {json.dumps(weight.name.partition('model.')[2] or weight.name)}" for weight in lowered.weights]
    roles += ["constant"] * len(lowered.constants)
    roles += [f"input {json.dumps(input_names[index])}" for index in lowered.inputs]
    roles += ["random numbers"] * len(lowered.draws)
    lines = [f"// %arg{index}: {role}\n" for index, role in enumerate(roles)]
    if lowered.guards:
        lines.append(
            f"// The last result holds {len(lowered.guards)} checks, such as of index ranges: 0 is a failure.\n"
        )
    return "".join(lines)
