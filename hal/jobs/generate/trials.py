"""Verifying a decoder's step: runs that hand the cache on, against the logits of one ordinary forward."""

from __future__ import annotations

import itertools
from dataclasses import dataclass, replace
from typing import Any, Sequence

import torch
from torch import Tensor

from hal.compiler.reference import Reference
from hal.errors import VerificationError, eager_errors
from hal.frontend.calls import Call
from hal.frontend.entries import original_of
from hal.frontend.flat import FlatModule, in_precision
from hal.frontend.isolation import private_rng
from hal.frontend.results import ResultSpec
from hal.frontend.tensors import padded
from hal.graph.domain import Domain
from hal.heap import release_memory
from hal.integrations.transformers.caches import layers_of, own_part, unsupported_cache_error
from hal.integrations.transformers.steps import at_once, max_positions
from hal.jobs.generate.cache import KeyValueCache, Step
from hal.jobs.generate.sizes import Sizes
from hal.runtime.variant import Variant
from hal.sizes.plan import shapes_of
from hal.verify.verdict import Verdict

_STEPS, _TAIL = 4, 5
_SHORT_PAST, _LONG_PAST = 3, 70
_PADDING = 2
_LARGE = 1024
_SAMPLE_ROWS, _SAMPLE_TOKENS = 4, 32


def verify_decoding(reference: Reference, variant: Variant) -> Verdict:
    """A program for chunks takes a whole one and a padded one; one for steps takes several, after a prompt."""
    release_memory()  # The trial's cache would come on top of what compiling has left.
    arguments = reference.call.arguments()[1]
    rows, tokens = next(iter(arguments["tokens"].values())).shape[:2]
    capacity = arguments["mask"].shape[1]
    if variant.bucket is not None and variant.bucket.sizes is None:
        sizes = (
            Sizes(2, 0, capacity),
            Sizes(1, 0, _large_capacity(reference, variant.bucket.symbolic.domain) or capacity),
        )
        trials = [_Trial(reference, each, (_TAIL, *[1] * _STEPS)) for each in sizes]
    else:
        counts = [1] * _STEPS if tokens == 1 else [tokens, min(_TAIL, tokens)]
        trials = [_Trial(reference, Sizes(rows, tokens, capacity), counts)]
    verdicts = [trial.verify(variant) for trial in trials]
    return max(verdicts, key=lambda verdict: verdict.max_scaled_error or 0)


def logits_of_random_tokens(reference: Reference) -> Tensor:
    """Eager's logits at each place of seeded random prompts. A step's own example is only token 0."""
    length = min(max_positions(reference.source.model) or _SAMPLE_TOKENS, _SAMPLE_TOKENS)
    trial = _Trial(reference, Sizes(_SAMPLE_ROWS, 0, length), [1] * length)
    return torch.cat(trial.eager_logits(seed=0), 1)


def _large_capacity(reference: Reference, domain: Domain) -> int | None:
    """One program serves all sizes, and some models go wrong only in a cache that is longer than their window."""
    capacity = min(max_positions(reference.source.model) or _LARGE, _LARGE)
    symbol = domain.shapes[reference.call.spec.tensor_names().index("mask")][1]
    values = {**domain.values(shapes_of(reference.call)), str(symbol): capacity}
    return capacity if symbol in domain.places() and not domain.broken(values) else None


@dataclass
class _InPyTorch:
    """The step that the backend was given, as a `Step`."""

    module: FlatModule
    call: Call
    results: ResultSpec

    def run(self, inputs: Sequence[Any]) -> list[Any]:
        return list(self.module.compute(inputs))

    def put(self, tensor: Tensor) -> Tensor:
        return tensor

    def get(self, handle: Tensor) -> Tensor:
        return handle

    def takes_handles_of(self, other: Any) -> bool:
        return True

    def hold(self) -> None:
        return None


class _Trial:
    """Runs of `counts` random tokens, on a cache that holds some already. `sizes.tokens` is 0 if it may vary."""

    def __init__(self, reference: Reference, sizes: Sizes, counts: Sequence[int]) -> None:
        self._reference, self._sizes, self._arguments = reference, sizes, reference.call.arguments()[1]
        # Each run needs room for its padding too.
        ends = [sum(counts[:index]) + max(count, sizes.tokens) for index, count in enumerate(counts)]
        self._counts = [count for count, end in zip(counts, ends) if end <= sizes.capacity] or [1]
        room = sizes.capacity - ends[len(self._counts) - 1]
        self._past = max(min(_LONG_PAST if sizes.tokens == 1 else _SHORT_PAST, room), 0)
        self._ends = list(itertools.accumulate(self._counts, initial=self._past))

    def verify(self, variant: Variant) -> Verdict:
        try:
            return self._verify(variant, seed=0)
        except VerificationError as error:
            first = error
        try:  # Rounding may by chance tip a choice, as of an expert. A fault shows again.
            return [self._verify(variant, seed) for seed in (1, 2)][-1]
        except VerificationError:
            self._blame_the_model()
            raise first from None

    def _blame_the_model(self) -> None:
        reference = self._reference
        try:
            self._verify(_InPyTorch(reference.run.module, reference.call, reference.results), seed=0)
        except VerificationError as error:
            problem = "in PyTorch too, it gives other logits with a cache of a fixed size that is filled in chunks"
            raise unsupported_cache_error(problem, (error.message,)) from None

    def eager_logits(self, seed: int) -> list[Tensor]:
        """Draw the tokens, and give the logits at the end of each run."""
        self._draw(torch.Generator().manual_seed(seed))
        with eager_errors("they are random tokens, to verify generation with"):
            return self._expected(None)

    def _verify(self, step: Step, seed: int) -> Verdict:
        reference, expected = self._reference, self.eager_logits(seed)
        names = [f"the prediction after token {end}" for end in self._ends[1:]]
        verifier = replace(
            reference.verifier(expected, [*self._tokens.values()]),
            eager=lambda inputs, precision: self._expected(precision),
            output_names=names,
        )
        actual = verifier.results_of(lambda inputs: self._logits(step))
        if verifier.random:
            return Verdict(reason="the model is random in eval mode, so its logits were not compared")
        return replace(verifier.verify_results(actual), second_input=f"checked, in {len(names)} runs on one cache")

    def _draw(self, generator: torch.Generator) -> None:
        arguments, rows, length = self._arguments, self._sizes.rows, self._ends[-1]

        def noise(like: Tensor, *shape: int) -> Tensor:
            return torch.randn(rows, *shape, generator=generator).to(like)

        def per_token(name: str, like: Tensor) -> Tensor:
            if like.is_floating_point():
                return noise(like, length, *like.shape[2:])
            if "position" in name:
                return (self._mask.cumsum(1) - 1).clamp(min=0)
            bound = self._reference.run.results[0].shape[-1] if name == "input_ids" else 1  # What it gives, it takes.
            return torch.randint(bound, (rows, length), generator=generator).to(like)

        self._mask: Tensor = arguments["mask"].new_ones(rows, length)
        self._mask[1:, : min(_PADDING, self._past)] = 0
        self._tokens = {name: per_token(name, like) for name, like in arguments["tokens"].items()}
        # A saved graph is its own reference, so any keys and values will do for it.
        self._layers: Any = {
            n: tuple(noise(t, t.shape[1], self._past, t.shape[3]) for t in pair)
            for n, pair in arguments["cache"].items()
        }
        self._memory = dict(memory := arguments["memory"])
        if memory:
            self._memory["states"] = noise(memory["states"], *memory["states"].shape[1:])
            self._memory["cache"] = {n: tuple(noise(t, *t.shape[1:]) for t in p) for n, p in memory["cache"].items()}
        self._real_memory = {name: self._memory[name] for name in memory if name != "cache"}
        if "mask" in memory:
            self._real_memory["mask"] = self._memory["mask"] = memory["mask"].new_ones(rows, memory["mask"].shape[1])
        if "mask" in memory and memory["mask"].shape[1] == memory["states"].shape[1] > _TAIL:
            self._memory["mask"][:, _TAIL:] = 0
            self._real_memory = {name: tensor[:, :_TAIL] for name, tensor in self._real_memory.items()}

    def _expected(self, precision: torch.dtype | None) -> list[Tensor]:
        """From a live model's run also come the keys and values that the program starts with."""
        reference, source = self._reference, self._reference.source
        model = reference.run.module.model if precision is None else source.converted(precision, keep=False)
        if not source.live:
            module = source.flat(model, reference.call, reference.results, precision) if precision else None
            return self._logits(_InPyTorch(module or reference.run.module, reference.call, reference.results))
        tokens, memory = (
            {name: in_precision(tensor, precision) for name, tensor in part.items()}
            for part in (self._tokens, self._real_memory)
        )
        wanted = self._mask.new_tensor(self._ends[1:]) - 1
        with reference.call.spec.context.applied(True), private_rng(enabled=reference.run.uses_rng):
            logits, cache = at_once(original_of(model), tokens, self._mask, memory, wanted)
        if precision is None:
            self._layers = _like(self._layers, layers_of(own_part(cache)))
        if precision is None and memory:
            self._memory["cache"] = _like(self._memory["cache"], layers_of(cache.cross_attention_cache))
        return list(logits.split(1, dim=1))

    def _logits(self, step: Step) -> list[Tensor]:
        cache, logits = KeyValueCache(self._layers, self._sizes.rows, self._past, self._memory), []
        for start, end in zip(self._ends, self._ends[1:]):
            sizes = self._sizes._replace(tokens=self._sizes.tokens or end - start)
            tokens = {name: tensor[:, start:end] for name, tensor in self._tokens.items()}
            with private_rng(enabled=self._reference.run.uses_rng):
                logits.append(cache.advance(step, sizes, tokens, self._mask)["logits"])
        return logits


def _like(likes: Any, layers: Any) -> Any:
    """Cut or padded to as many tokens."""
    return {
        n: tuple(padded(t[:, :, : like.shape[2]], like.shape).to(like) for t, like in zip(layers[n], pair))
        for n, pair in likes.items()
    }
