"""What a compiled program takes and gives."""

from __future__ import annotations

import json
from dataclasses import dataclass
from typing import Callable, NamedTuple, Sequence

import safetensors.torch
import torch
from torch import Tensor

from hal_mhlo.kernels.specs import Kernels
from hal_mhlo.lowering.preparing import Recipe
from hal_mhlo.lowering.tracing import dtype_name, machine_typed


class Check(NamedTuple):
    """A condition that eager PyTorch would check, and the name of the captured node that it belongs to."""

    message: str
    is_index: bool
    node: str | None


@dataclass
class Interface:
    """A program's signature. Its arguments are the weights and constants, the inputs and the random draws, in order.

    The results are those of the captured graph that are not empty, then one flag for each check, in one vector.
    """

    resident: list[Recipe]
    """How to make each argument that stays on the device, from the graph's weights and from `constants`."""
    constants: list[Tensor]
    inputs: list[int]
    """The positions of the inputs that are not empty."""
    draws: Sequence[Callable[[], Tensor]] | None
    """Functions that draw random numbers before each call. None after loading a program with any: files hold none."""
    results: list[Tensor]
    """A meta tensor for each result of the captured graph."""
    checks: list[Check]
    kernels: Kernels = ()
    """The kernels that are yet to be compiled."""

    def returned(self) -> list[Tensor]:
        """A meta tensor for each result of the program itself."""
        flags = torch.empty(len(self.checks), dtype=torch.int32, device="meta")
        return [machine_typed(like) for like in (*self.results, flags) if like.numel()]

    def positions(self, carried: Sequence[tuple[int, int]]) -> dict[int, int]:
        """For each carried input's argument in the program, its result there. An empty tensor is neither."""
        returned = [index for index, like in enumerate(self.results) if like.numel()]
        pairs = [(index, result) for index, result in carried if result in returned]
        return {len(self.resident) + self.inputs.index(index): returned.index(result) for index, result in pairs}

    def to_files(self) -> dict[str, bytes]:
        """The inverse of `from_files`."""
        fields = {
            "resident": self.resident,
            "inputs": self.inputs,
            "random": bool(self.draws),
            "results": [[dtype_name(like.dtype), like.shape] for like in self.results],
            "checks": self.checks,
        }
        constants = {str(index): constant for index, constant in enumerate(self.constants)}
        return {"interface.json": json.dumps(fields).encode(), "constants": safetensors.torch.save(constants)}

    @classmethod
    def from_files(cls, files: dict[str, bytes]) -> Interface:
        """The inverse of `to_files`."""
        fields, constants = json.loads(files["interface.json"]), safetensors.torch.load(files["constants"])
        return cls(
            fields["resident"],
            [constants[str(index)] for index in range(len(constants))],
            fields["inputs"],
            None if fields["random"] else [],
            [torch.empty(shape, dtype=vars(torch)[dtype], device="meta") for dtype, shape in fields["results"]],
            [Check(*check) for check in fields["checks"]],
        )
