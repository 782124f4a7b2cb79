"""How a call's flat results become the model's own, with its side effects."""

from __future__ import annotations

from typing import Any, Mapping, NamedTuple, Sequence

import torch
from torch import Tensor

from hal.errors import OR_FALL_BACK, InputError
from hal.frontend.calls import Call
from hal.frontend.effects import Write, replay
from hal.frontend.shadow import Slot
from hal.frontend.tensors import span_of
from hal.frontend.tree import Builder, Node, paths


class Trim(NamedTuple):
    """A dimension that follows a padded length, and is `extra` longer than it."""

    place: int
    dim: int
    table: int
    extra: int


class ResultSpec(NamedTuple):
    """The flat results are the `picked` leaves, then the `mutated` inputs.

    The leaves are the tensors in `result`, in `edits`, in `writes` and in the state after the call. A place is a
    position among the flat inputs followed by the flat results.
    """

    result: Node
    edits: tuple[tuple[int, Node], ...]
    """The new contents of each input container that the call changes, by its number."""
    picked: tuple[int, ...]
    """The leaves that are computed: neither an input passed through, nor a repeat."""
    mutated: tuple[int, ...]
    sources: tuple[int, ...]
    """The place of each leaf."""
    names: tuple[str, ...]
    dtypes: tuple[torch.dtype, ...]
    devices: tuple[torch.device, ...]
    reads_storage: bool = False
    carried: tuple[tuple[int, int], ...] = ()
    """Pairs of a flat input and the flat result that is its value in the next call."""
    loss: int = 0
    trims: tuple[Trim, ...] = ()
    writes: tuple[Write, ...] = ()
    """What the call does to Python values."""
    draws_in_python: bool = False
    """Whether the results depend on Python's or NumPy's random numbers, so that only running its Python is right."""

    def without_writes(self) -> ResultSpec:
        """The spec without its effects, for an artifact, which has no Python values to write to."""
        first = _count_tensors([self.result, *(node for _, node in self.edits)])
        last = first + _count_tensors([write.value for write in self.writes])
        return self._replace(writes=(), sources=self.sources[:first] + self.sources[last:])

    def check(self, call: Call) -> None:
        """Raise for inputs whose place in memory would show in eager."""
        for index, tensor in enumerate(call.tensors if self.reads_storage else ()):
            if tensor.storage_offset() or not tensor.is_contiguous():
                raise InputError(
                    f"the model uses as_strided, and {call.spec.tensor_names()[index]} is a strided or offset view",
                    help=f"pass tensor.clone(memory_format=torch.contiguous_format); {OR_FALL_BACK}",
                )
        spans = list(map(span_of, call.tensors)) if self.mutated else []
        for index in self.mutated:
            for other, span in enumerate(spans):
                if other != index and max(span.start, spans[index].start) < min(span.stop, spans[index].stop):
                    names = call.spec.tensor_names()
                    raise InputError(
                        f"forward writes to {names[index]}, which shares memory with {names[other]}",
                        code="overlapping-inputs",
                        help=f"pass {names[other]}.clone(); {OR_FALL_BACK}",
                    )

    def unflatten(self, call: Call, results: Sequence[Tensor], state: Mapping[str, Slot], model: Any = None) -> Any:
        """Apply a call's side effects to its arguments, the `state` and the `model`, and return its result."""
        for index, result in zip(self.mutated, results[len(self.picked) :]):
            tensor = call.tensors[index]
            is_parameter = tensor.is_leaf and tensor.requires_grad
            with torch.set_grad_enabled(result.requires_grad and not is_parameter):
                (tensor if tensor.shape == result.shape else tensor.resize_(result.shape)).copy_(result)
        places = [*call.tensors, *results]
        for place, dim, table, extra in self.trims if call.lengths else ():
            places[place] = places[place].narrow(dim, 0, max(call.lengths[table] + extra, 0)).contiguous()
        builder = Builder([places[source] for source in self.sources], call.containers)
        value = builder.build(self.result)
        for number, node in self.edits:
            builder.fill(call.containers[number], node)
        if self.writes:
            replay(model, self.writes, builder)
        copies: dict[int, Tensor] = {}  # One tensor under two names stays one.
        for slot, tensor in zip(state.values(), builder.tensors):
            if tensor is not slot.tensor:
                if isinstance(slot.tensor, torch.nn.Parameter):
                    slot.tensor.data = tensor.detach().clone()
                else:
                    slot.holder[slot.key] = copies.setdefault(id(tensor), tensor.clone())
        return value


def _count_tensors(trees: Sequence[Node]) -> int:
    return sum(node.kind == "tensor" for tree in trees for _, node in paths(tree, ""))
