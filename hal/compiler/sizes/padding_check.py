"""For `buckets` that pad with values: learning how to trim the results, and checking that the padding never shows."""

from __future__ import annotations

import contextlib
import itertools
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor

from hal.compiler.reference import Reference
from hal.errors import HalError, HalWarning, IncompatibleConfigError, VerificationError
from hal.frontend.eager import eager_failure
from hal.frontend.isolation import PrivateRng
from hal.frontend.results import Trim
from hal.frontend.saved import SavedModel
from hal.frontend.tensors import plain
from hal.sizes.by_value import Arguments, Padding, pad_values
from hal.stages import stage
from hal.verify.samples import DRAWS, Draw, Sampler

# A maximum over zeros shows only among negative values, and a minimum among positive ones.
_DRAWS = (None, *DRAWS, Draw("negative values", 4, sign=-1), Draw("positive values", 4, sign=1))
_SEEDS_FOR_SUSPECTS = 3


def check_padding(reference: Reference) -> tuple[Reference, list[HalWarning]]:
    """The reference, with how to trim each padded result, and any doubts; or raise, if padding changes the answer."""
    tables, model = reference.selection.config.buckets, reference.source.model
    if not tables:
        return reference, []
    trims: list[Trim] = []
    doubts = []
    if isinstance(model, SavedModel):  # It has no other lengths to compare with.
        model.check_padded_weights()
        trims += model.artifact.find(reference.call).results.trims
    elif reference.results.mutated or reference.call.spec.state or reference.source.updates_weights:
        raise _unfit("the model writes to its inputs, state or weights, so padding would leave traces")
    else:
        with stage("padding"):
            for table in range(len(tables)):
                check = _Check(reference, table)
                trims += check.trims
                doubts.append("at length 1 the model drops a dimension, which hal keeps" if check.squeezes else None)
                doubts.append("the model is random" if reference.run.random else check.compare_samples())
    help = "name the model's mask in buckets and pass it; or make sure that the pad value can never matter"
    warnings = [HalWarning(f"padding may show: {doubt}", code="padding", help=help) for doubt in doubts if doubt]
    return replace(reference, results=reference.results._replace(trims=tuple(trims))), warnings


class _Check:
    """One table of buckets, at one size."""

    def __init__(self, reference: Reference, table: int) -> None:
        self._reference, self._index = reference, table
        self._padding = padding = Padding(reference.selection.config.buckets, reference.source.binder)
        self._table, self._verifier = padding.tables[table], reference.verifier()
        arguments = reference.call.arguments()
        self._sizes = padding.lengths(arguments)
        self._size, lengths = self._sizes[table], reference.call.lengths or self._sizes
        self._given = min(lengths[table], self._size - 1)
        shortest = min(max([0, *(size for size in self._table.sizes if size < self._size)]) + 1, self._size - 1)
        self._served = sorted({shortest, (shortest + self._size) // 2, self._given, self._size - 1} - {0})
        self._full = padding.resized(padding.resized(arguments, lengths), self._sizes, _repeated)
        self._masks = self._find_masks(padding.named(padding.resized(arguments, lengths)))
        # A number among the other arguments may be a length or a position, and so not fit a shorter input.
        numbers = [node.detail for _, node in reference.call.spec.leaves() if node.cls is int]
        self._least = max([1, *(number for number in numbers if number <= self._given)])
        self._served = [length for length in self._served if length >= self._least]
        self.trims = self._find_trims(arguments, lengths[table])

    def compare_samples(self) -> str | None:
        """Raise if a sample shows the padding. Returns any reason to doubt that none ever will."""
        shortest = next(
            (n for n in (*range(1, 9), 16, 32, 64) if self._least <= n < self._size and self._takes(n)), self._given
        )
        lengths = sorted({shortest, shortest + 1, *self._served}.intersection(range(1, self._size)))
        if not lengths:
            return None
        samples = [(self._given, None, 0), *((lengths[0], draw, 0) for draw in _DRAWS)]
        samples += [(length, draw, 1) for length, draw in zip(lengths, itertools.cycle(DRAWS))]
        suspect = any(self._reads_padding(length) for length in {lengths[0], self._given})
        if suspect:
            samples += itertools.product(lengths, _DRAWS[1:], range(2, 2 + _SEEDS_FOR_SUSPECTS))
        for length, draw, seed in samples:
            short = self._cut(self._drawn(draw, seed), length)
            if (length, draw) == (self._given, None) or not self._masks_all(short):
                self._compare(short, self._padding.resized(short, self._sizes), length, draw)
        return "the model reads padded positions, though no sample that hal tried came out wrong" if suspect else None

    def _find_masks(self, named: dict[str, Any]) -> set[str]:
        """The arguments that look like masks; or else, of several, the last that has only ones and zeros."""
        tensors = {name: named[name] for name in self._table.dims if named.get(name) is not None}
        masks = Sampler(list(tensors.values()), list(tensors), self._reference.source.model).masks
        flags = [
            n for n, t in tensors.items() if ((t == 0) | (t == 1)).all() and (t != self._table.pad.get(n, 0)).any()
        ]
        return masks or set(flags[-1:] if len(tensors) > 1 else [])

    def _find_trims(self, arguments: Arguments, length: int) -> list[Trim]:
        runs = {}
        for shorter in self._served:
            try:
                runs[shorter] = self._eager(self._cut(self._full, shorter))
            except HalError as error:
                raise _unfit("the structure of the result, or a Python number in it, depends on the length") from error
            except Exception as error:
                if shorter == length:
                    raise eager_failure(error, self._reference.call) from error
        whole = self._eager(arguments)
        self.squeezes = 1 in runs and len(runs) > 1 and [t.dim() for t in runs[1]] != [t.dim() for t in whole]
        if self.squeezes:
            del runs[1], self._served[0]
        if self._served and not runs:
            raise _unfit(f"the model refuses inputs shorter than {self._size}")
        names, trims = [*self._reference.call.spec.tensor_names(), *self._reference.results.names], []
        for place, tensor in enumerate(whole):
            for dim, full in enumerate(tensor.shape):
                seen = {shorter: run[place].shape[dim : dim + 1] for shorter, run in runs.items()}
                if all(size == (full,) for size in seen.values()):
                    continue
                if any(size != (shorter + full - self._size,) for shorter, size in seen.items()):
                    problem = "depends on the length, but does not follow it one for one"
                    raise _unfit(f"dimension {dim} of {names[place]} {problem}")
                trims.append(Trim(place, dim, self._index, full - self._size))
        return trims

    def _takes(self, length: int) -> bool:
        with contextlib.suppress(Exception):
            return bool(self._eager(self._cut(self._full, length)))
        return False

    def _reads_padding(self, length: int) -> bool:
        """Whether other pad values, outside the masks, would change the answer."""
        hostile = self._padding.named(self._drawn(DRAWS[1], 0))

        def fill(name: str, tensor: Tensor, dim: int, count: int) -> Tensor:
            if name in self._masks:
                return pad_values(tensor, dim, count, self._table.pad.get(name, 0))
            rest: Tensor = hostile[name].narrow(dim, 0, count)
            return rest

        short = self._cut(self._drawn(DRAWS[0], 0), length)
        try:
            if not self._masks_all(short):
                self._compare(short, self._padding.resized(short, self._sizes, fill), length, DRAWS[0])
        except VerificationError:
            return True
        return False

    def _compare(self, short: Arguments, padded: Arguments, length: int, draw: Draw | None) -> None:
        try:
            expected, actual = self._eager(short), self._eager(padded)
            for place, dim, _, extra in self.trims:
                actual[place] = actual[place].narrow(dim, 0, length + extra)
        except Exception:  # What eager refuses, no caller passes.
            return
        count = len(self._reference.call.tensors)
        if length not in self._served and [t.shape for t in actual] != [t.shape for t in expected]:
            return
        where = f"an input padded from {length} to {self._size}" + (f", with {draw.name}" if draw else "")
        try:
            self._verifier.judge(actual[count:], expected[count:], expected[:count], where)
        except VerificationError as error:
            error.code, error.message = "padding", f"padding changes the model's answer: {error.message}"
            error.help = "name the model's mask in buckets and pass it, or correct the pad values; or add dynamic=True"
            raise

    def _eager(self, arguments: Arguments) -> list[Tensor]:
        """The flat inputs, then eager's flat results."""
        inputs = list(map(plain, self._reference.source.binder.bind(*arguments).tensors))
        with PrivateRng():
            return [*inputs, *self._reference.run.module.compute(inputs)]

    def _drawn(self, draw: Draw | None, seed: int) -> Arguments:
        call = self._reference.source.binder.bind(*self._full)
        sampler = self._reference.sampler(list(map(plain, call.tensors)), self._masks)
        return call.spec.unflatten(sampler.draw(draw, seed) if draw else call.tensors)[:2]

    def _cut(self, arguments: Arguments, length: int) -> Arguments:
        """Small integers outside the buckets may be lengths or positions. They stay the example's, within `length`."""
        sizes = [*self._sizes[: self._index], length, *self._sizes[self._index + 1 :]]
        call, example = (
            self._reference.source.binder.bind(*a) for a in (self._padding.resized(arguments, sizes), self._full)
        )
        tensors, bucketed = list(call.tensors), {name for table in self._padding.tables for name in table.dims}
        for index, (name, given) in enumerate(zip(call.spec.tensor_names(), example.tensors)):
            counts = name not in bucketed and given.dtype in (torch.int32, torch.int64)
            if counts and bool((given.abs() <= self._table.sizes[-1]).all()):
                tensors[index] = given.clamp(max=max(length - 1, 1))
        return call.spec.unflatten(tensors)[:2]

    def _masks_all(self, arguments: Arguments) -> bool:
        """Whether cutting left a row with nothing to attend to, for which no answer is the right one."""
        full, short = self._padding.named(self._full), self._padding.named(arguments)
        pads = {name: self._table.pad.get(name, 0) for name in self._masks}
        masks = [name for name, pad in pads.items() if (full[name] != pad).any()]
        return any((short[name] == pads[name]).all(-1).any() for name in masks)


def _repeated(name: str, tensor: Tensor, dim: int, count: int) -> Tensor:
    return tensor.index_select(dim, torch.arange(count, device=tensor.device) % tensor.shape[dim])


def _unfit(problem: str) -> IncompatibleConfigError:
    return IncompatibleConfigError(problem, code="buckets", help="use dynamic=True instead, or pad the inputs yourself")
