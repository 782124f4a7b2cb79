"""The usual call, with its Python work done once: only tensors go in, and nothing is mutated."""

from __future__ import annotations

import operator
from typing import Any, Sequence

from torch import Tensor

from hal.facade.variant import Variant
from hal.model.calls import Call, plain
from hal.model.layout import conclude

kind_of = operator.attrgetter("shape", "dtype", "device", "layout")
"""A tensor's part of a signature. It raises for other values."""


class Shortcut:
    """A variant that has run and given sound results, and the order in which it takes a call's values."""

    def __init__(self, variant: Variant, call: Call, order: Sequence[int]) -> None:
        self.variant = variant
        self._call = call._replace(tensors=[])
        self._order = None if list(order) == sorted(order) else order
        outcome = variant.layout.outcome
        self._one_tensor = outcome.structure.result.kind == "tensor" and len(outcome.picked) == 1

    @staticmethod
    def fits(variant: Variant, call: Call) -> bool:
        """Whether calls like this one need nothing but a run."""
        outcome = variant.layout.outcome
        flat = all(node.kind == "tensor" for node in call.form.arguments)
        return flat and variant.in_place and not (outcome.mutated or outcome.reads_storage)

    def __call__(self, values: Sequence[Tensor]) -> Any:
        """What the model would return."""
        if self._order is not None:
            values = [values[index] for index in self._order]
        try:
            results = self.variant.executable.run([*map(plain, values)])
        except (Exception, SystemExit) as error:
            raise self.variant.failure(error)  # noqa: B904 - it has its cause
        if self._one_tensor:
            return results[0]
        return conclude(self.variant.layout, self._call._replace(tensors=[*values]), [*results], {})
