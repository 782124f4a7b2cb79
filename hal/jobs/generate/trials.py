"""The trials for prefill and decode: runs that hand the cache on, against the logits of one ordinary forward."""

from __future__ import annotations

import itertools
from dataclasses import replace
from typing import Any, Iterator, Sequence

import torch
from torch import Tensor

from hal.compiler.reference import Reference
from hal.errors import VerificationError, eager_errors
from hal.frontend.domain import Domain
from hal.frontend.entries import original_of
from hal.frontend.flat import FlatModule, in_precision
from hal.frontend.isolation import private_rng
from hal.frontend.tensors import padded
from hal.heap import release_memory
from hal.jobs.generate.layout import Layout, into_ring
from hal.jobs.generate.library import (
    LAST_POSITION,
    Layers,
    Library,
    is_position,
    map_layers,
    map_memory,
    shape_of,
    tensors_of,
    unsupported_cache_error,
)
from hal.jobs.generate.sizes import Sizes
from hal.jobs.generate.step import Program, StepInputs, after_step
from hal.runtime.buffer import Buffer
from hal.runtime.variant import Variant
from hal.sizes.plan import shapes_of
from hal.verify.tolerance import coarsest
from hal.verify.trials import Trial, Verdict

_DECODE_STEPS, _SHORT_CHUNK = 4, 5
_SHORT_PAST, _LONG_PAST = 3, 70
_LEFT_PADDING = 2
_LARGE_CAPACITY = 1024
_SAMPLE_BATCH, _SAMPLE_TOKENS = 4, 32


def decode_trials(library: Library, reference: Reference, variant: Variant) -> Iterator[Trial]:
    """Prefill is tried on a full and a padded chunk, and decode on several tokens after a prompt."""
    release_memory()  # The trial's cache would come on top of what compiling has left.
    arguments = reference.call.arguments()[1]
    layout, (batch, count) = Layout.of_call(arguments), shape_of(arguments["tokens"])
    rows = len([*tensors_of(arguments["cache"]), *arguments.get("states", {}).values()][0])
    sizes = Sizes(batch, count, arguments["mask"].shape[1], rows)
    # A recurrent state is built up from the first token, and takes no padded chunk.
    steps = [1] * _DECODE_STEPS * (2 if layout.is_recurrent else 1)
    chunks = [count, count if layout.is_recurrent else min(_SHORT_CHUNK, count)]
    cases = [(sizes, steps if count == 1 else chunks)]
    if variant.bucket is not None and variant.bucket.sizes is None:  # One symbolic program takes any sizes.
        large = _large_capacity(library, reference, variant.bucket.symbolic.domain) or sizes.capacity
        counts = cases[0][1] if layout.is_recurrent else [_SHORT_CHUNK, *steps]
        cases = [(Sizes(2, 0, sizes.capacity), counts), (Sizes(1, 0, large), counts)]
        cases += [(Sizes(3, 0, large), steps)] if layout.own_positions and 1 in counts else []
    for case in cases:
        yield RandomText(library, reference, *case).trial(variant)


def logits_of_random_tokens(library: Library, reference: Reference) -> list[Tensor]:
    """Eager's logits at each position of seeded random prompts. A step's own example is only token 0."""
    length = min(library.max_positions(reference.source.model) or _SAMPLE_TOKENS, _SAMPLE_TOKENS)
    return [torch.cat(RandomText(library, reference, Sizes(_SAMPLE_BATCH, 0, length), [1] * length).draw(0), 1)]


def _large_capacity(library: Library, reference: Reference, domain: Domain) -> int | None:
    """Some models go wrong only in a cache that is longer than their sliding window."""
    capacity = min(library.max_positions(reference.source.model) or _LARGE_CAPACITY, _LARGE_CAPACITY)
    symbol = domain.shapes[reference.call.spec.tensor_names().index("mask")][1]
    values = {**domain.values(shapes_of(reference.call)), str(symbol): capacity}
    return capacity if symbol in domain.places() and not domain.broken(values) else None


class InPyTorch:
    """The flat module that the backend was given, run as its variant would be."""

    def __init__(self, reference: Reference, module: FlatModule | None = None) -> None:
        self.call, self.results, self._module = reference.call, reference.results, module or reference.run.module

    def run(self, inputs: Sequence[Any]) -> list[Any]:
        results = list(self._module.compute([each.read() if isinstance(each, Buffer) else each for each in inputs]))
        for index, result in self.results.carried:
            inputs[index].handle = results[result]
        return results


class RandomText:
    """Random tokens: some that are in the cache already, and then runs of `counts` tokens each.

    `sizes.tokens` is 0 if the program takes any number. Where the model allows it, the rows are at different
    positions: each is behind the first row by its *lag*, and repeats its first token until that is made up.
    """

    def __init__(self, library: Library, reference: Reference, sizes: Sizes, counts: Sequence[int]) -> None:
        self._library, self._reference, self._sizes = library, reference, sizes
        self._layout = layout = Layout.of_call(reference.call.arguments()[1])
        # Each run needs capacity for its padding too.
        ends = [sum(counts[:index]) + max(count, sizes.tokens) for index, count in enumerate(counts)]
        counts = [count for count, end in zip(counts, ends) if end <= sizes.capacity] or [1]
        spare, is_decode = sizes.capacity - ends[len(counts) - 1], max(sizes.tokens, *counts) == 1
        self._past = 0 if layout.is_recurrent else max(min(_LONG_PAST if is_decode else _SHORT_PAST, spare), 0)
        self._ends = list(itertools.accumulate(counts, initial=self._past))
        most = (2 if layout.is_recurrent else max(self._past - _SHORT_PAST, 0)) * (is_decode and layout.own_positions)
        self._lags = [(0, most, most // 2)[row % 3] for row in range(sizes.batch)]
        # In a cache with more rows than the batch, the batch's are in another order.
        self._slots = list(range(sizes.batch) if sizes.rows == sizes.batch else range(sizes.rows - 1, 0, -1))
        del self._slots[sizes.batch :]

    def trial(self, program: Program) -> Trial:
        """The program must give eager's logits at the end of each run."""
        return Trial(lambda seed: self._compare(program, seed), diagnose=self._blame_the_model)

    def draw(self, seed: int) -> list[Tensor]:
        """Draw the tokens, the mask and the cache's contents, and give eager's logits at the end of each run."""
        generator, arguments = torch.Generator().manual_seed(seed), self._reference.call.arguments()[1]
        batch, length, memory = self._sizes.batch, self._ends[-1], arguments["memory"]
        vocabulary = self._layout.vocabulary or self._reference.run.results[0].shape[-1]

        def noise(like: Tensor, *shape: int) -> Tensor:
            return torch.randn(batch, *shape, generator=generator).to(like)

        def per_token(name: str, like: Tensor) -> Tensor:
            if like.is_floating_point():
                return noise(like, length, *like.shape[2:])
            if name == LAST_POSITION:
                return torch.full_like(self._mask, length - 1)
            if is_position(name):
                positions = (self._mask.cumsum(1) - 1).clamp(min=0)
                return positions.view(batch, length, *[1] * (like.dim() - 2)).expand(-1, -1, *like.shape[2:])
            return torch.randint(vocabulary if name == "input_ids" else 1, (batch, length), generator=generator).to(
                like
            )

        self._mask: Tensor = arguments["mask"].new_ones(batch, length)
        self._mask[1:, : min(_LEFT_PADDING, length // 2 if self._layout.is_recurrent else self._past)] = 0
        self._tokens = {name: per_token(name, like) for name, like in arguments["tokens"].items()}
        # A saved graph is its own reference, so any keys and values will do. A live model's run replaces these.
        self._layers = map_layers(
            arguments["cache"], lambda like: noise(like, like.shape[1], self._past, like.shape[3])
        )
        self._memory = dict(memory)
        if memory:
            self._memory["states"] = noise(memory["states"], *memory["states"].shape[1:])
            self._memory["cache"] = map_layers(memory["cache"], lambda like: noise(like, *like.shape[1:]))
        self._real_memory = {name: self._memory[name] for name in memory if name != "cache"}
        if "mask" in memory:
            self._real_memory["mask"] = self._memory["mask"] = memory["mask"].new_ones(batch, memory["mask"].shape[1])
        if "mask" in memory and memory["mask"].shape[1] == memory["states"].shape[1] > _SHORT_CHUNK:
            self._memory["mask"][:, _SHORT_CHUNK:] = 0
            self._real_memory = {name: tensor[:, :_SHORT_CHUNK] for name, tensor in self._real_memory.items()}
        with eager_errors("they are random tokens, to verify generation with"):
            return self._eager_logits(None)

    def _eager_logits(self, precision: torch.dtype | None) -> list[Tensor]:
        """At the end of each run: with the model as it is, or wholly in a `precision`."""
        reference, source = self._reference, self._reference.source
        model = reference.run.module.model if precision is None else source.converted(precision, keep=False)
        if not source.live:
            module = source.flat(model, reference.call, reference.results, precision) if precision else None
            return self._as_computed(self._logits(InPyTorch(reference, module)))
        tokens, memory = (
            {name: in_precision(tensor, precision) for name, tensor in part.items()}
            for part in (self._tokens, self._real_memory)
        )
        lasts = torch.stack([self._positions(end - 1) for end in self._ends[1:]], 1)
        wanted, columns = lasts.unique(return_inverse=True)
        with reference.call.spec.context.applied(True), private_rng(enabled=reference.run.uses_rng):
            logits, own, cross = self._library.plain_forward(original_of(model), tokens, self._mask, memory, wanted)
        if precision is None and self._past:
            self._layers = _fitted(own, self._layers)
        if precision is None and memory:
            self._memory["cache"] = _fitted(cross, self._memory["cache"])
        logits = logits[torch.arange(len(logits))[:, None], columns].masked_fill(self._is_padding(lasts), 0)
        runs = list(logits.split(1, dim=1))
        return self._as_computed(runs) if precision is None else runs

    def _as_computed(self, logits: list[Tensor]) -> list[Tensor]:
        """`STEP` gives float32. Logits that were computed in 16 bits are judged in 16 bits all the same."""
        if not self._layout.vocabulary:
            return logits
        narrow = coarsest([torch.float32, *self._reference.run.dtypes])
        is_exact = all(torch.equal(each.to(narrow).float(), each.float()) for each in logits)
        return [each.to(narrow if is_exact else torch.float32) for each in logits]

    def _positions(self, first_row: int) -> Tensor:
        """Each row's position, when the first row is at this one."""
        return (first_row - self._mask.new_tensor(self._lags)).clamp(min=0)

    def _is_padding(self, positions: Tensor) -> Tensor:
        """Padding has no logits to compare."""
        return self._mask.gather(1, positions)[..., None] == 0

    def _compare(self, program: Program, seed: int) -> Verdict:
        expected, names = self.draw(seed), [f"the prediction after token {end}" for end in self._ends[1:]]
        verifier = self._reference.verifier(expected, [*self._tokens.values()])
        verifier = replace(verifier, eager=lambda inputs, precision: self._eager_logits(precision), output_names=names)
        dtype = expected[0].dtype if self._layout.vocabulary else None
        actual = verifier.results_of(lambda inputs: [each.to(dtype=dtype) for each in self._logits(program)])
        if verifier.random:
            return Verdict(reason="the model is random in eval mode, so its logits were not compared")
        return replace(verifier.verify_results(actual), second_input=f"checked, in {len(names)} runs on one cache")

    def _blame_the_model(self) -> None:
        try:
            self._compare(InPyTorch(self._reference), seed=0)
        except VerificationError as error:
            problem = "in PyTorch too, it gives other logits with a cache of a fixed size that is filled in chunks"
            raise unsupported_cache_error(problem, (error.message,)) from None

    def _buffers(self) -> list[Buffer]:
        """A cache that holds each row's past tokens, and then the memory."""
        tensors = self._layout.zeros(self._sizes.rows, self._sizes.capacity)
        for tensor, past in zip(tensors, tensors_of(self._layers) if self._past else ()):
            size = min(self._past, tensor.shape[2])
            for row, (slot, lag) in enumerate(zip(self._slots, self._lags)):
                length = self._past - lag
                tensor[slot, :, :size] = into_ring(past[row : row + 1, :, :length], length, size)[0]
        map_memory(self._memory, tensors.append)
        return [*map(Buffer, tensors)]

    def _logits(self, program: Program) -> list[Tensor]:
        buffers, found, device = self._buffers(), [], self._mask.device
        rows = torch.arange(self._sizes.batch, device=device)[:, None]
        for start, end in zip(self._ends, self._ends[1:]):
            sizes, starts = self._sizes._replace(tokens=self._sizes.tokens or end - start), self._positions(start)
            places = starts[:, None] + torch.arange(end - start, device=device)
            tokens = {name: tensor[rows, places] for name, tensor in self._tokens.items()}
            mask = self._mask[:, :end] * (torch.arange(end, device=device) <= places[:, -1:])
            inputs = StepInputs(self._layout, sizes, tokens, mask, starts.tolist(), self._slots)
            given = {name: buffer.read() for name, buffer in inputs.tokens.items()}, inputs.mask.read(), starts
            with private_rng(enabled=self._reference.run.uses_rng):
                inputs.run(program, buffers)
            logits = inputs.logits.read().to(device)
            if self._layout.vocabulary and not isinstance(program, InPyTorch):
                _check_what_follows(inputs, after_step(*given, starts.new_tensor([end - start - 1]), logits), end)
            found.append(logits.masked_fill(self._is_padding(places[:, -1:]), 0))
        return found


def _check_what_follows(inputs: StepInputs, expected: tuple[Any, ...], end: int) -> None:
    """A step must pick the highest of its own logits, and leave the right arguments for the next step."""
    picked, tokens, mask, start = expected
    pairs = {"picked token": (inputs.picked, picked), "mask": (inputs.mask, mask), "position": (inputs.start, start)}
    pairs.update(
        {name: (inputs.tokens[name], tensor) for name, tensor in tokens.items() if not tensor.is_floating_point()}
    )
    for name, (buffer, tensor) in pairs.items():
        if not torch.equal(buffer.read().to(tensor.device), tensor):
            raise VerificationError(f"the {name} after token {end} is not the one that follows from the step's logits")


def _fitted(layers: Layers, likes: Layers) -> Layers:
    """The layers, cut or padded to as many tokens as `likes` have."""

    def fit(tensor: Tensor, like: Tensor) -> Tensor:
        return padded(tensor[:, :, : like.shape[2]], like.shape).to(like)

    return {number: tuple(map(fit, layers[number], tensors)) for number, tensors in likes.items()}
