"""A decoder's step in the pipeline. Its cache is large, so its examples are blank, and its eager run is small."""

from __future__ import annotations

from contextlib import suppress
from typing import Sequence

from torch import Tensor

from hal.compiler.reference import Reference
from hal.compiler.selection import Selection
from hal.errors import InputError
from hal.frontend.calls import Call
from hal.frontend.source import Source
from hal.frontend.tensors import blank
from hal.integrations.transformers.caches import unsupported_cache_error
from hal.integrations.transformers.steps import max_positions

_SMALL = {"tokens": (1, 2), "mask": (1, 4), "cache": (2, 4)}
"""By argument, a dimension and its size in the eager run."""


class StepReference(Reference):
    """Its `call` has the program's sizes. The cache and the memory are carried."""

    def __init__(self, selection: Selection, source: Source, call: Call) -> None:
        small = call.with_tensors(list(map(_small, call.spec.tensor_names(), call.tensors))) if source.live else call
        try:
            super().__init__(selection, source, small)
        except InputError as error:
            if error.stage != "eager" or error.__cause__ is None:
                raise
            problem = f"with one of a fixed size, {error.message.partition(': ')[2]}"
            raise unsupported_cache_error(
                problem, tuple(note for note in error.notes if note.startswith("at "))
            ) from error
        _refuse_changes([*self.source.state, *["its inputs"] * len(self.results.mutated)])
        if selection.precision is not None:  # The tolerance must follow the model's own dtypes, not its cache's.
            own = {each.dtype for each in source.model.parameters()}
            self.run.dtypes = own | (self.run.dtypes - {selection.precision})
        carried = [name.startswith(("cache", "memory")) for name in call.spec.tensor_names()]
        places = zip(range(len(carried))[-sum(carried) :], range(len(self.results.names))[-sum(carried) :])
        self.call, self.outlines = call.copied(), []
        self.results = self.results._replace(carried=tuple(places))

    def refuse_late_changes(self) -> None:
        """For Python code that depends on values: past its last position, a model may rescale its own tensors."""
        names, far = self.example.spec.tensor_names(), 2 * (max_positions(self.source.model) or 0)
        tensors = [tensor + far if "position" in name else tensor for name, tensor in zip(names, self.example.tensors)]
        with suppress(InputError):  # It takes no such positions.
            _refuse_changes(self.source.run_eager(self.example.with_tensors(tensors)).written)


def _refuse_changes(changed: Sequence[str]) -> None:
    if changed:
        raise unsupported_cache_error(f"its forward also changes {changed[0]}, which generations would share")


def _small(name: str, tensor: Tensor) -> Tensor:
    shape = list(tensor.shape)
    if (argument := name.partition("[")[0]) in _SMALL:
        dim, size = _SMALL[argument]
        shape[dim] = min(shape[dim], size)
    return blank(shape, tensor.dtype, tensor.device)
