"""The trials for prefill and decode: runs that hand the KV cache on, against the logits of one ordinary forward."""

from __future__ import annotations

import itertools
from dataclasses import replace
from typing import Any, Callable, Iterator, Sequence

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
from hal.jobs.generate.cache import KeyValueCache, Step
from hal.jobs.generate.library import Layers, Library, map_layers, shape_of, unsupported_cache_error
from hal.jobs.generate.sizes import Sizes
from hal.runtime.buffer import Buffer
from hal.runtime.variant import Variant
from hal.sizes.plan import shapes_of
from hal.verify.trials import Trial, Verdict

DECODE_STEPS, _SHORT_CHUNK = 4, 5
_SHORT_PAST, _LONG_PAST = 3, 70
_LEFT_PADDING = 2
_LARGE_CAPACITY = 1024
_SAMPLE_BATCH, _SAMPLE_TOKENS = 4, 32


def decode_trials(library: Library, reference: Reference, variant: Variant) -> Iterator[Trial]:
    """Prefill is tried on a full and a padded chunk, and decode on several tokens after a prompt."""
    release_memory()  # The trial's cache would come on top of what compiling has left.
    sizes = sizes_of(reference)
    if variant.bucket is not None and variant.bucket.sizes is None:  # One symbolic program does both.
        large = _large_capacity(library, reference, variant.bucket.symbolic.domain) or sizes.capacity
        cases = [
            (each, [_SHORT_CHUNK, *[1] * DECODE_STEPS]) for each in (Sizes(2, 0, sizes.capacity), Sizes(1, 0, large))
        ]
    else:
        cases = [(sizes, [1] * DECODE_STEPS if sizes.tokens == 1 else [sizes.tokens, min(_SHORT_CHUNK, sizes.tokens)])]
    for case in cases:
        yield RandomText(library, reference, *case).trial(variant)


def logits_of_random_tokens(library: Library, reference: Reference) -> list[Tensor]:
    """Eager's logits at each position of seeded random prompts. A step's own example is only token 0."""
    length = min(library.max_positions(reference.source.model) or _SAMPLE_TOKENS, _SAMPLE_TOKENS)
    return [torch.cat(RandomText(library, reference, Sizes(_SAMPLE_BATCH, 0, length), [1] * length).draw(0), 1)]


def sizes_of(reference: Reference) -> Sizes:
    """The sizes of a step's call."""
    arguments = reference.call.arguments()[1]
    return Sizes(*shape_of(arguments["tokens"]), arguments["mask"].shape[1])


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
    """Random tokens: some that are in the KV cache already, and then runs of `counts` tokens each.

    `sizes.tokens` is 0 if the program takes any number. `vocabulary` is by default the width of the logits.
    """

    def __init__(
        self, library: Library, reference: Reference, sizes: Sizes, counts: Sequence[int], vocabulary: int = 0
    ) -> None:
        self._library, self._reference, self._sizes = library, reference, sizes
        self._vocabulary = vocabulary or reference.run.results[0].shape[-1]
        # Each run needs capacity for its padding too.
        ends = [sum(counts[:index]) + max(count, sizes.tokens) for index, count in enumerate(counts)]
        counts = [count for count, end in zip(counts, ends) if end <= sizes.capacity] or [1]
        spare = sizes.capacity - ends[len(counts) - 1]
        self.past = max(min(_LONG_PAST if sizes.tokens == 1 else _SHORT_PAST, spare), 0)
        self.ends = list(itertools.accumulate(counts, initial=self.past))

    def trial(self, step: Step) -> Trial:
        """The program must give eager's logits at the end of each run."""
        return Trial(lambda seed: self._compare(step, seed), diagnose=self._blame_the_model)

    def draw(self, seed: int) -> list[Tensor]:
        """Draw `tokens`, `mask` and the cache's contents, and give eager's logits at the end of each run."""
        generator, arguments = torch.Generator().manual_seed(seed), self._reference.call.arguments()[1]
        batch, length, memory = self._sizes.batch, self.ends[-1], arguments["memory"]

        def noise(like: Tensor, *shape: int) -> Tensor:
            return torch.randn(batch, *shape, generator=generator).to(like)

        def per_token(name: str, like: Tensor) -> Tensor:
            if like.is_floating_point():
                return noise(like, length, *like.shape[2:])
            if "position" in name:
                return (self.mask.cumsum(1) - 1).clamp(min=0)
            bound = self._vocabulary if name == "input_ids" else 1
            return torch.randint(bound, (batch, length), generator=generator).to(like)

        self.mask: Tensor = arguments["mask"].new_ones(batch, length)
        self.mask[1:, : min(_LEFT_PADDING, self.past)] = 0
        self.tokens = {name: per_token(name, like) for name, like in arguments["tokens"].items()}
        # A saved graph is its own reference, so any keys and values will do. A live model's run replaces these.
        self._layers = map_layers(arguments["cache"], lambda like: noise(like, like.shape[1], self.past, like.shape[3]))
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
            return self.eager_logits(None)

    def eager_logits(self, precision: torch.dtype | None) -> list[Tensor]:
        """At the end of each run: with the model as it is, or wholly in a `precision`."""
        reference, source = self._reference, self._reference.source
        model = reference.run.module.model if precision is None else source.converted(precision, keep=False)
        if not source.live:
            module = source.flat(model, reference.call, reference.results, precision) if precision else None
            return self._logits(InPyTorch(reference, module))
        tokens, memory = (
            {name: in_precision(tensor, precision) for name, tensor in part.items()}
            for part in (self.tokens, self._real_memory)
        )
        wanted = self.mask.new_tensor(self.ends[1:]) - 1
        with reference.call.spec.context.applied(True), private_rng(enabled=reference.run.uses_rng):
            logits, own, cross = self._library.plain_forward(original_of(model), tokens, self.mask, memory, wanted)
        if precision is None:
            self._layers = _fitted(own, self._layers)
        if precision is None and memory:
            self._memory["cache"] = _fitted(cross, self._memory["cache"])
        return list(logits.split(1, dim=1))

    def new_cache(self) -> KeyValueCache:
        """A cache that holds the past tokens."""
        return KeyValueCache(self._layers, self._sizes.batch, self.past, self._memory)

    def judge(self, run: Callable[[], list[Tensor]], expected: list[Tensor], eager: Callable[[Any], Any]) -> Verdict:
        """Compare one result for each run. `eager` gives the expected results again, in any precision."""
        names = [f"the prediction after token {end}" for end in self.ends[1:]]
        verifier = self._reference.verifier(expected, [*self.tokens.values()])
        verifier = replace(verifier, eager=lambda inputs, precision: eager(precision), output_names=names)
        actual = verifier.results_of(lambda inputs: run())
        if verifier.random:
            return Verdict(reason="the model is random in eval mode, so its logits were not compared")
        return replace(verifier.verify_results(actual), second_input=f"checked, in {len(names)} runs on one cache")

    def _compare(self, step: Step, seed: int) -> Verdict:
        return self.judge(lambda: self._logits(step), self.draw(seed), self.eager_logits)

    def _blame_the_model(self) -> None:
        try:
            self._compare(InPyTorch(self._reference), seed=0)
        except VerificationError as error:
            problem = "in PyTorch too, it gives other logits with a cache of a fixed size that is filled in chunks"
            raise unsupported_cache_error(problem, (error.message,)) from None

    def _logits(self, step: Step) -> list[Tensor]:
        cache, logits = self.new_cache(), []
        for start, end in zip(self.ends, self.ends[1:]):
            sizes = self._sizes._replace(tokens=self._sizes.tokens or end - start)
            tokens = {name: tensor[:, start:end] for name, tensor in self.tokens.items()}
            with private_rng(enabled=self._reference.run.uses_rng):
                logits.append(cache.advance(step, sizes, tokens, self.mask)["logits"])
        return logits


def _fitted(layers: Layers, likes: Layers) -> Layers:
    """The layers, cut or padded to as many tokens as `likes` have."""

    def fit(tensor: Tensor, like: Tensor) -> Tensor:
        return padded(tensor[:, :, : like.shape[2]], like.shape).to(like)

    return {n: (fit(layers[n][0], keys), fit(layers[n][1], values)) for n, (keys, values) in likes.items()}
