"""Buckets: padding a call to one of a few sizes, and learning how to cut its results back."""

from __future__ import annotations

import inspect
import itertools
from typing import Any, Iterator, Mapping, Sequence

import torch
from torch import Tensor

from hal.config.buckets import Buckets
from hal.errors import HalError, IncompatibleConfigError, InputError, VerificationError, suggest
from hal.facade.trial import Trial
from hal.model.calls import Binder, spec_of
from hal.model.layout import Cut


class Padding:
    """Applies a config's buckets to a model's arguments."""

    def __init__(self, groups: Sequence[Buckets], binder: Binder) -> None:
        self._groups = groups
        self._binder = binder

    def findings(self) -> Iterator[HalError]:
        """An error for each name that forward cannot take."""
        parameters = self._binder.signature.parameters
        if all(p.kind not in (inspect.Parameter.VAR_KEYWORD, p.VAR_POSITIONAL) for p in parameters.values()):
            for name in (name for group in self._groups for name in group.dims if name not in parameters):
                yield _unfit(f"buckets names {name!r}, which is not an argument of forward", suggest(name, parameters))

    def pad(self, args: Sequence[Any], kwargs: Mapping[str, Any]) -> tuple[list[Any], dict[str, Any], list[int]]:
        """The padded arguments, and each group's true length."""
        named = self._named(args, kwargs)
        lengths = [_length(group, named) for group in self._groups]
        sizes = []
        for group, length in zip(self._groups, lengths):
            if length > group.sizes[-1]:
                raise InputError(
                    f"{' and '.join(filter(named.__contains__, group.dims))} has the length {length},"
                    f" and the largest bucket is {group.sizes[-1]}",
                    code="bucket-size",
                    help="shorten the input, or add a larger size to buckets",
                )
            sizes.append(next(size for size in group.sizes if size >= length))
        return (*self.resized(args, kwargs, sizes), lengths)

    def resized(
        self, args: Sequence[Any], kwargs: Mapping[str, Any], sizes: Sequence[int]
    ) -> tuple[list[Any], dict[str, Any]]:
        """The arguments, padded or cut to one size for each group."""
        named = self._named(args, kwargs)
        for group, size in zip(self._groups, sizes):
            for name, dim in group.dims.items():
                if named.get(name) is not None:
                    named[name] = _resized(named[name], dim, size, group.pad.get(name, 0))
        values = list(named.values())
        return values[: len(args)], dict(zip(kwargs, values[len(args) :]))

    def every_size(self) -> Iterator[tuple[int, ...]]:
        """Each combination of buckets."""
        return itertools.product(*(group.sizes for group in self._groups))

    def cuts(
        self, trial: Trial, args: Sequence[Any], kwargs: Mapping[str, Any], lengths: Sequence[int]
    ) -> tuple[Cut, ...]:
        """Find the dimensions of the results that follow each length, and check in eager that padding is harmless."""
        if trial.probe.outcome.mutated or trial.form.state or trial.snapshot.training:
            raise _unfit("the model writes to its inputs or state, or trains, so padding would leave traces")
        sizes = [_length(group, self._named(args, kwargs)) for group in self._groups]
        cuts: list[Cut] = []
        for index, (size, length) in enumerate(zip(sizes, lengths)):
            runs = {}
            for shorter in sorted({min(length, size - 1), size * 3 // 4, size - 1} - {0}):
                try:
                    short = self.resized(args, kwargs, [*sizes[:index], shorter, *sizes[index + 1 :]])
                    runs[shorter] = (short, self._eager(trial, *short))
                except InputError:
                    if shorter == length:
                        raise
            if size > 1 and not runs:
                raise _unfit(f"the model refuses inputs shorter than {size}")
            found = _following(trial, index, size, {shorter: pool for shorter, (_, pool) in runs.items()})
            for shorter, (short, pool) in list(runs.items())[:2]:
                padded = self._eager(trial, *self.resized(*short, sizes))
                for place, dim, _, extra in found:
                    padded[place] = padded[place].narrow(dim, 0, shorter + extra)
                _check_harmless(trial, padded, pool, f"{shorter} to {size}")
            cuts += found
        return tuple(cuts)

    def _eager(self, trial: Trial, args: Sequence[Any], kwargs: Mapping[str, Any]) -> list[Tensor]:
        """The flat inputs, then eager's flat results."""
        other = Trial(trial.target, trial.snapshot, self._binder.bind(args, kwargs, {}, False), None)
        if other.probe.outcome != trial.probe.outcome:
            raise _unfit("the structure of the result, or a Python number in it, depends on the length")
        return [*other.inputs, *other.probe.results]

    def _named(self, args: Sequence[Any], kwargs: Mapping[str, Any]) -> dict[str, Any]:
        return {**dict(zip(self._binder.names(len(args)), args)), **kwargs}


def _length(group: Buckets, named: Mapping[str, Any]) -> int:
    lengths = {}
    for name, dim in group.dims.items():
        value = named.get(name)
        if value is not None:
            if not isinstance(value, Tensor) or not -value.dim() <= dim < value.dim():
                given = spec_of(value) if isinstance(value, Tensor) else f"a {type(value).__name__}"
                raise InputError(f"buckets pads dimension {dim} of {name}, which is {given}", help="correct dims")
            lengths[name] = value.shape[dim]
    if len(set(lengths.values())) != 1:
        problem = f"these differ: {lengths}" if lengths else f"the call has none of them: {', '.join(group.dims)}"
        raise InputError(
            f"the arguments in one table of buckets must have one length, but {problem}",
            help="correct dims; lengths that vary apart each need a table",
        )
    if 0 in lengths.values():
        raise InputError(f"{next(iter(lengths))} is empty, and cannot be padded", help="pass at least one element")
    return next(iter(lengths.values()))


def _resized(tensor: Tensor, dim: int, size: int, value: Any) -> Tensor:
    if tensor.shape[dim] >= size:
        return tensor.narrow(dim, 0, size)
    shape = list(tensor.shape)
    shape[dim] = size - shape[dim]
    try:
        return torch.cat([tensor, tensor.new_full(shape, value)], dim)
    except RuntimeError as error:
        raise InputError(f"the pad value {value} does not fit {spec_of(tensor)}", help="correct pad") from error


def _following(trial: Trial, group: int, size: int, pools: Mapping[int, list[Tensor]]) -> list[Cut]:
    whole = Trial(trial.target, trial.snapshot, trial.call, None) if trial.batching else trial
    names = [*trial.form.tensor_names(), *trial.probe.outcome.names]
    cuts = []
    for place, tensor in enumerate([*whole.inputs, *whole.probe.results]):
        for dim, full in enumerate(tensor.shape):
            seen = {length: pool[place].shape[dim] for length, pool in pools.items() if dim < pool[place].dim()}
            if all(other == full for other in seen.values()) and len(seen) == len(pools):
                continue
            if len(seen) < len(pools) or any(other - length != full - size for length, other in seen.items()):
                raise _unfit(
                    f"dimension {dim} of {names[place]} depends on the length, but does not follow it one for one"
                )
            cuts.append((place, dim, group, full - size))
    return cuts


def _check_harmless(trial: Trial, padded: list[Tensor], exact: list[Tensor], change: str) -> None:
    count = len(trial.inputs)
    if trial.target.config.verify and not trial.probe.random:
        try:
            trial.verifier().agree(padded[count:], exact[count:], f"an input padded from {change}")
        except VerificationError as error:
            error.code, error.message = "padding", f"padding changes the model's answer: {error.message}"
            error.help = "name the model's mask in buckets and pass it, or correct the pad values; or remove buckets"
            raise


def _unfit(problem: str, help: str = "remove buckets, and pad the inputs yourself") -> IncompatibleConfigError:
    return IncompatibleConfigError(problem, code="buckets", help=help)
