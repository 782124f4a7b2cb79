"""Eager PyTorch's side of one signature: all that is known about a variant before it is compiled."""

from __future__ import annotations

from contextlib import nullcontext
from typing import Any, Collection, Sequence

import torch
from torch import Tensor

from hal._torch.eager import HOOK_TABLES
from hal.compiler.selection import Selection
from hal.contract.request import Request
from hal.errors import HalError, IncompatibleConfigError, InputError
from hal.frontend.calls import Call
from hal.frontend.context import Context
from hal.frontend.eager import observed
from hal.frontend.effects import CACHE, Effect, names_of, python_state_error, recorded_slots
from hal.frontend.entries import DECODE, PROJECT
from hal.frontend.isolation import fused_attention, private_rng, reseed
from hal.frontend.saved import SavedModel
from hal.frontend.shadow import slots
from hal.frontend.source import Source, refuse_exotic
from hal.frontend.tensors import plain, spec_of, without_history
from hal.integrations.transformers.caches import unsupported_cache_error
from hal.jobs.train.setup import find_loss
from hal.sizes.buckets import Bucket
from hal.stages import stage
from hal.verify.precisions import Widening
from hal.verify.samples import DRAWS, Sampler
from hal.verify.tolerance import TOLERANCES, coarsest, differs
from hal.verify.verifier import Verifier

_MAX_ROUNDS = 3
"""Of finding new effects. A model may write to another location in each run."""


class Reference:
    """An example call and its eager run. What that turns out to mutate gives `source` and `call` more state."""

    def __init__(self, selection: Selection, source: Source, call: Call) -> None:
        self.selection = selection
        self.bucket: Bucket | None = None
        """The bucket to compile for the call, if it has a plan."""
        self.batching = selection.plugin.batching(selection.request(source))
        refuse_exotic(call)
        rounds = 0
        with stage("eager"):
            while True:
                self.source, self.call = source, call.copied()
                self.example = self.call._replace(tensors=self.micro_batches(self.call.tensors)[0])
                self.run = source.run_eager(self.example)
                self._refuse_unfollowable_writes()
                written = self.run.written if source.training is None else []  # Training updates buffers itself.
                if written and source.state.keys() >= set(written):
                    raise python_state_error([f"{name} (through a global that names the model)" for name in written])
                if written or (self.run.spec.mutated and not source.mutating):
                    source = source.with_state(written)
                elif new := set(effects := self._followable_effects()) - set(source.effects):
                    if (rounds := rounds + 1) > _MAX_ROUNDS:
                        raise python_state_error(names_of([effect.path for effect in new]))
                    source = source.with_effects(effects)
                else:
                    break
                call = source.binder.rebind(call, *self.call.arguments())
            loss = 0 if source.optimizer is None else find_loss(self.run.spec.names, self.run.results)
            self.results = self.run.spec._replace(loss=loss)
        self.outlines = [torch.empty(each.shape, dtype=each.dtype, device="meta") for each in self.run.results]
        """The results without their values, which a variant can afford to keep."""

    def request(self) -> Request:
        """A request to compile this signature."""
        return self.selection.request(self.source, self.call, self.results, expected=self.outlines, bucket=self.bucket)

    def sampler(self, examples: Sequence[Tensor], masks: Collection[str] = ()) -> Sampler:
        """For further inputs like these."""
        return Sampler(examples, self.call.spec.tensor_names(), self.source.model, masks)

    def verifier(self, expected: Sequence[Tensor] | None = None, inputs: Sequence[Tensor] = ()) -> Verifier:
        """With results that are `expected`, if those are known. It draws inputs like the call's, or like `inputs`."""
        if expected is None:
            is_eager_s = self.batching is None and not self.run.masks_an_encoder
            expected = self.run.results if is_eager_s else self.eager(self.call.tensors)
        config = self.selection.config
        return Verifier(
            eager=self.eager,
            sampler=self.sampler(inputs or self.call.tensors),
            expected=expected,
            output_names=self.results.names,
            computed=coarsest(self.run.dtypes),
            precision=config.precision and getattr(torch, config.precision),
            rtol=config.rtol,
            atol=config.atol,
            random=self.run.random,
            seeded=lambda inputs, seed: self.eager(inputs, None, seed),
            quantized=config.quantize is not None,
        )

    def eager(self, inputs: Sequence[Tensor], precision: torch.dtype | None = None, seed: int = 0) -> Sequence[Tensor]:
        """Eager's flat results, batched as the device batches: as the model is, or wholly in a `precision`."""
        module, finer = self.run.module, False
        if precision is not None:
            finer = TOLERANCES[precision] < TOLERANCES[coarsest(self.run.dtypes)]
            module = self.source.flat(self.source.converted(precision, keep=False), self.call, self.results, precision)

        def run(watch: bool) -> list[tuple[Tensor, ...]]:
            reseed(seed)
            with private_rng(enabled=self.run.uses_rng), Widening(
                precision
            ) if precision and finer and watch else nullcontext():
                return [tuple(map(without_history, module.compute(batch))) for batch in self.micro_batches(inputs)]

        with fused_attention() if self.run.masks_an_encoder and precision is None else nullcontext():
            results = observed(run)
        return results[0] if self.batching is None else [self.batching.join(parts) for parts in zip(*results)]

    def micro_batches(self, inputs: Sequence[Tensor]) -> list[list[Tensor]]:
        """The inputs, cut as the device cuts them."""
        if self.batching is None or self.batching.factor == 1:
            return [list(inputs)]
        factor = self.batching.factor
        for name, tensor in zip(self.call.spec.tensor_names(), inputs):
            size = len(tensor) if tensor.dim() else 0
            if size == 0 or size % factor:
                raise InputError(
                    f"the batch of {name}={spec_of(tensor)} is not a multiple of the config's batch factor, {factor}",
                    code="batch-size",
                    notes=[self.batching.explanation] if self.batching.explanation else [],
                    help=f"use a batch of {(size // factor + 1) * factor}, or lower the factor",
                )
        return [[tensor.chunk(factor)[index] for tensor in inputs] for index in range(factor)]

    def _followable_effects(self) -> tuple[Effect, ...]:
        """The run's; or raise, where the program's runs are not the caller's calls one for one."""
        effects, is_split = self.run.effects, self.batching is not None and self.batching.factor > 1
        if is_split or self.source.training is not None:
            # What a hook sets before a module's forward is for that module's own use, as with `weight_norm`.
            every = slots(self.source.model)
            for_hooks = {n for n in recorded_slots(effects) if n in every and vars(every[n].module)[HOOK_TABLES[0]]}
            effects = tuple(Effect(e.path, CACHE) if recorded_slots([e]) & for_hooks else e for e in effects)
        names = ", ".join(names_of([write.effect.path for write in self.run.spec.writes if write.effect in effects]))
        if names and is_split:
            message = f"forward writes to {names:.200}, which cannot be followed when the batch is split"
            raise IncompatibleConfigError(message, help="return the new value instead of writing it")
        if names and self.call.spec.entry in (PROJECT, DECODE):
            raise unsupported_cache_error(f"its forward also writes to {names:.200}, which would see padded steps")
        return effects

    def _refuse_unfollowable_writes(self) -> None:
        run, batching, training = self.run, self.batching, self.source.training
        if training is not None:
            refused = [name for name in run.written if isinstance(training.tensors[name], torch.nn.Parameter)]
            refused += run.reassigned
            why = "in training, where only buffers may change, and only in place"
        else:
            refused, why = list(run.written) if batching and batching.factor > 1 else [], "when the batch is split"
        for index in run.spec.mutated if batching else ():
            parts: Any = batching and [self.example.tensors[index]] * batching.factor
            if batching and batching.join(parts).shape != self.call.tensors[index].shape:
                refused, why = [self.call.spec.tensor_names()[index]], "unless every micro-batch's results come back"
        if refused:
            raise IncompatibleConfigError(
                f"forward writes to {refused[0]}, which cannot be followed {why}",
                help="return the new value instead of writing it",
            )


def simplest(selection: Selection, source: Source, call: Call, usual: Context) -> Call:
    """The call without its strides and repeats, and in the `usual` context; unless eager can tell the two apart."""
    if isinstance(source.model, SavedModel):
        return source.model.artifact.as_saved(call)
    if call.spec.entry:
        return call
    simple = call.simplified(source.mutating).with_fields(context=usual)
    if simple.signature == call.signature:
        return call
    with selection.deadline():
        return _simple_if_alike(selection, source, call, simple)


def _simple_if_alike(selection: Selection, source: Source, call: Call, simple: Call) -> Call:
    given = Reference(selection, source, call)
    if given.results.reads_storage:  # Such a model refuses strided inputs at the call.
        return call.with_fields(strides=())
    if source.differentiated and given.run.uses_rng and call.spec.strides:  # Eager's masks follow the strides.
        return call
    if given.source.mutating and simple.spec.positions != call.spec.positions:
        return call
    try:
        other = Reference(selection, source, simple)
    except HalError:
        return call
    if given.run.masks_an_encoder and simple.spec.context.ordinary_encoders != call.spec.context.ordinary_encoders:
        return call  # It shows only for some masks.
    # For each of the simple call's places, that in the given one: the repeats, any new state, then the results.
    places = list(range(len(call.tensors)) if source.mutating else call.spec.positions)
    places += range(len(call.tensors), len(given.call.tensors) + len(given.run.results))
    return simple if _behave_alike(given, other, places) else call


def _behave_alike(given: Reference, simple: Reference, places: list[int]) -> bool:
    results = simple.results._replace(sources=tuple(places[place] for place in simple.results.sources))
    if (results, simple.run.dtypes) != (given.results, given.run.dtypes):
        return False
    for inputs in (given.call.tensors, given.sampler(given.call.tensors).draw(DRAWS[0], 0)):
        inputs = list(map(plain, given.call.spec.with_strides(inputs)))
        separate = [inputs[place].clone() for place in places[: len(simple.call.tensors)]]
        try:
            pairs = zip(given.eager(inputs), simple.eager(separate))
        except Exception:  # It refuses the values that were drawn.
            continue
        if any(differs(a, b, TOLERANCES[coarsest([*given.run.dtypes, a.dtype])]) for a, b in pairs):
            return False
    return True
