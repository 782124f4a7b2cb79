"""Noticing between two tokens that the model has changed."""

from __future__ import annotations

from typing import Any

from hal._torch.eager import is_copy_on_write, storage_address
from hal.dispatch.dispatcher import Dispatcher
from hal.frontend.guards import Guards
from hal.frontend.tensors import storage_of


class ModelWatch:
    """A program's guards, without the checksums that they take of memory whose writes leave no mark.

    Those would read every such weight a second time for each token.
    """

    def __init__(self, program: Dispatcher) -> None:
        self._program, self._table = program, (table := program.current())
        self._guards: Guards = table.direct.get(ModelWatch) or Guards(table.source.survey, table.reads, copies=False)
        table.direct[ModelWatch] = self._guards
        self._weights = [tensor for tensor in table.source.survey.weights.tensors if storage_of(tensor)]
        self._marks = self._read_marks()

    def is_unchanged(self) -> bool:
        """Whether the variants that were looked up since it was made are still those for the model."""
        is_current = self._program.variants.table is self._table
        return is_current and self._guards.hold() and self._read_marks() == self._marks

    def _read_marks(self) -> list[Any]:
        return [*map(storage_address, self._weights), *map(is_copy_on_write, self._weights)]
