"""Which dimensions of a call's tensors the config lets vary."""

from __future__ import annotations

import re
from typing import Sequence

from hal.config.schema import Config
from hal.errors import IncompatibleConfigError, suggest
from hal.frontend.calls import Binder, Call
from hal.frontend.tensors import spec_of


def varying(config: Config, call: Call, binder: Binder) -> list[tuple[int, int]]:
    """The dimensions that may vary, as pairs of a flat input's index and a dimension.

    With `dynamic`, an input that is not named also varies where it has a named dimension's position and size.
    """
    every = [(index, dim) for index, tensor in enumerate(call.tensors) for dim in range(tensor.dim())]
    if config.dynamic is True:
        return every
    named = [place for table in config.buckets for item in table.dims.items() for place in places_of(call, *item)]
    for name, dims in (config.dynamic or {}).items():
        _check_dynamic(name, dims, call, binder)
        named += [place for dim in dims for place in places_of(call, name, dim)]
    alike = {(dim, call.tensors[index].shape[dim]) for index, dim in named} if config.dynamic else set()
    return [(i, dim) for i, dim in every if (i, dim) in named or (dim, call.tensors[i].shape[dim]) in alike]


def places_of(call: Call, name: str, dim: int) -> list[tuple[int, int]]:
    """The dimension `dim` of each tensor that goes by this name and has that dimension."""
    ranks = {index: call.tensors[index].dim() for index in tensors_named(call, name)}
    return [(index, dim % rank) for index, rank in ranks.items() if -rank <= dim < rank]


def tensors_named(call: Call, name: str) -> list[int]:
    """The indices of the flat inputs with this name: as an argument, inside that argument, or as a key in another."""
    paths = [path for path, node in call.spec.leaves() if node.kind == "tensor"]
    return sorted({place for path, place in zip(paths, call.spec.positions) if name in _names(path)})


def _names(path: str) -> list[str]:
    words = re.findall(r"\w+", path)
    return [path, *words[:1], *words[-1:]]


def _check_dynamic(name: str, dims: Sequence[int], call: Call, binder: Binder) -> None:
    """Raise unless `dynamic` can apply to this name. The name may be an argument that this call leaves out."""
    tensors = [call.tensors[index] for index in tensors_named(call, name)]
    known = [*binder.signature.parameters, *(each for path in call.spec.tensor_names() for each in _names(path))]
    if not tensors and name not in known:
        message = f"dynamic names {name!r}, which is not an argument of forward"
        raise IncompatibleConfigError(message, code="dynamic", help=suggest(name, dict.fromkeys(known)))
    if not tensors and any(name in _names(path) and node.detail is not None for path, node in call.spec.leaves()):
        message = f"dynamic names {name}, which is not a tensor"
        raise IncompatibleConfigError(message, code="dynamic", help="pass a number that changes as a tensor")
    for dim in dims:
        if tensors and not places_of(call, name, dim):
            message = f"dynamic names dimension {dim} of {name}, which is {spec_of(tensors[0])}"
            raise IncompatibleConfigError(message, code="dynamic", help="count its dimensions from 0")
