"""Noticing that tensors were written to, or pointed at other memory."""

from __future__ import annotations

import itertools
from typing import Any, Sequence

from torch import Tensor
from torch.optim.optimizer import register_optimizer_step_post_hook

from hal.model.tensors import storage_of, tensors_in, type_of
from hal.torch_internals import version_and_shape_of

_steps = itertools.count()
_last_step: dict[int, int] = {}


def note_step(optimizer: Any, *arguments: Any) -> None:
    """Mark an optimizer's parameters as written: fused ones, and writes through `.data`, bump no version."""
    stepped = (id(parameter) for group in optimizer.param_groups for parameter in group["params"])
    _last_step.update(dict.fromkeys(stepped, next(_steps)))


register_optimizer_step_post_hook(note_step)


class WriteMarks:
    """Tensors' versions and addresses, cheap to read in every call. Writes through `.data` or NumPy leave no mark."""

    def __init__(self, tensors: Sequence[Tensor]) -> None:
        tensors = [part for tensor in tensors for part in tensors_in("", tensor).values()]
        self.identities = list(map(id, tensors))
        self._counted = [tensor for tensor in tensors if not tensor.is_inference()]
        self._stored = [tensor for tensor in tensors if storage_of(tensor)]
        self.marks = self.read()

    def read(self) -> list[Any]:
        """The marks as they are now."""
        return [
            *map(version_and_shape_of, self._counted),
            *map(Tensor.data_ptr, self._stored),
            *map(Tensor.stride, self._stored),
            *map(_last_step.get, self.identities),
        ]


class TypeMarks(WriteMarks):
    """For tensors that every call reads anew, whose values do not matter."""

    def read(self) -> list[Any]:
        return list(map(type_of, self._counted))
