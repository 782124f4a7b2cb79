"""Padding a call's arguments to the config's buckets, with the user's pad values. The graph is not rewritten."""

from __future__ import annotations

import itertools
from typing import Any, Callable, Iterator, Mapping, Sequence, Tuple

import torch
from torch import Tensor

from hal.config.buckets import Buckets
from hal.errors import HalError, IncompatibleConfigError, InputError, memory_errors, suggest
from hal.frontend.calls import Binder, Call
from hal.frontend.tensors import spec_of

Arguments = Tuple[Sequence[Any], Mapping[str, Any]]
Fill = Callable[[str, Tensor, int, int], Tensor]
"""Makes the padding to append, from an argument's name, its tensor, a dimension and a length."""


class Padding:
    """Applies the config's tables of buckets to a model's arguments. With no tables, it changes nothing."""

    def __init__(self, tables: Sequence[Buckets], binder: Binder) -> None:
        self.tables = tables
        self._binder = binder

    def findings(self) -> Iterator[HalError]:
        """An error for each name that forward cannot take."""
        parameters = self._binder.signature.parameters
        if all(p.kind not in (p.VAR_KEYWORD, p.VAR_POSITIONAL) for p in parameters.values()):
            for name in (name for table in self.tables for name in table.dims if name not in parameters):
                message = f"buckets names {name!r}, which is not an argument of forward"
                yield IncompatibleConfigError(message, code="buckets", help=suggest(name, parameters))

    def bind(self, args: Sequence[Any], kwargs: Mapping[str, Any]) -> Call:
        """The call, with each length padded to the smallest bucket that fits."""
        if not self.tables:
            return self._binder.bind(args, kwargs)
        lengths = self.lengths((args, kwargs))
        for table, length in zip(self.tables, lengths):
            if length > table.sizes[-1]:
                raise InputError(
                    f"{' and '.join(filter(self.named((args, kwargs)).__contains__, table.dims))} has the length"
                    f" {length}, and the largest bucket is {table.sizes[-1]}",
                    code="bucket-size",
                    help="shorten the input, or add a larger size to buckets",
                )
        sizes = [next(size for size in table.sizes if size >= length) for table, length in zip(self.tables, lengths)]
        return self._binder.bind(*self.resized((args, kwargs), sizes))._replace(lengths=lengths)

    def padded(self, call: Call) -> Call:
        """As `bind`, for an example, unless it is padded already."""
        if call.lengths or not self.tables:
            return call
        return self.bind(*call.arguments()).with_fields(context=call.spec.context)

    def every_bucket(self, example: Call) -> Iterator[Call]:
        """An example for each combination of sizes."""
        for sizes in itertools.product(*(table.sizes for table in self.tables)):
            call = self._binder.rebind(example, *self.resized(example.arguments(), sizes))
            yield call._replace(lengths=list(map(min, example.lengths or sizes, sizes)))

    def lengths(self, arguments: Arguments) -> list[int]:
        """The arguments' length in each table of buckets."""
        return [_length(table, self.named(arguments)) for table in self.tables]

    @memory_errors()
    def resized(self, arguments: Arguments, sizes: Sequence[int], fill: Fill | None = None) -> Arguments:
        """The arguments, cut or padded to one size for each table. A tensor passed twice stays one tensor."""
        named = self.named(arguments)
        made: dict[Any, Tensor] = {}
        for table, size in zip(self.tables, sizes):
            for name, dim, tensor in [(n, d, named[n]) for n, d in table.dims.items() if named.get(n) is not None]:
                key, missing = (id(tensor), dim, table.pad.get(name, 0), size), size - tensor.shape[dim]
                if key not in made and missing > 0:
                    rest = fill(name, tensor, dim, missing) if fill else pad_values(tensor, dim, missing, key[2])
                    made[key] = torch.cat([tensor, rest], dim)
                named[name] = made.setdefault(key, tensor.narrow(dim, 0, size) if missing < 0 else tensor)
        values, count = list(named.values()), len(arguments[0])
        return values[:count], dict(zip(arguments[1], values[count:]))

    def named(self, arguments: Arguments) -> dict[str, Any]:
        """All arguments by name, the positional arguments included."""
        return self._binder.named(*arguments)


def pad_values(tensor: Tensor, dim: int, count: int, value: Any) -> Tensor:
    """The padding to append to a tensor: `count` entries of `value` along `dim`."""
    shape = list(tensor.shape)
    shape[dim] = count
    try:
        single = tensor.new_full((), value)
    except (RuntimeError, OverflowError) as error:
        raise InputError(f"the pad value {value} does not fit {spec_of(tensor)}", help="correct pad") from error
    return single.expand(shape).clone(memory_format=torch.contiguous_format)


def _length(table: Buckets, named: Mapping[str, Any]) -> int:
    lengths = {}
    for name, dim in table.dims.items():
        value = named.get(name)
        if value is not None:
            if not isinstance(value, Tensor) or not -value.dim() <= dim < value.dim():
                given = spec_of(value) if isinstance(value, Tensor) else f"a {type(value).__name__}"
                raise InputError(f"buckets pads dimension {dim} of {name}, which is {given}", help="correct dims")
            lengths[name] = value.shape[dim]
    if len(set(lengths.values())) != 1:
        problem = f"these differ: {lengths}" if lengths else f"the call has none of them: {', '.join(table.dims)}"
        raise InputError(
            f"the arguments in one table of buckets must have one length, but {problem}",
            help="correct dims; lengths that vary apart each need a table",
        )
    if 0 in lengths.values():
        raise InputError(f"{next(iter(lengths))} is empty, and cannot be padded", help="pass at least one element")
    return next(iter(lengths.values()))
