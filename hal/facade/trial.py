"""One input signature, tried in eager: all that is known about a variant before it is compiled."""

from __future__ import annotations

from dataclasses import replace
from typing import TYPE_CHECKING, Callable, Sequence

import torch
from torch import Tensor

from hal.contract.records import Batching
from hal.contract.request import LazyGraph, Request
from hal.contract.stages import stage
from hal.errors import IncompatibleConfigError, InputError, ModelLoadError
from hal.facade.snapshot import Snapshot, converted
from hal.facade.target import Target
from hal.facade.training import find_loss
from hal.model.calls import Call, plain, refuse_exotic, spec_of
from hal.model.flat import FlatModule
from hal.model.layout import Layout
from hal.model.probe import probe
from hal.model.shadow import slots
from hal.verify.tolerance import coarsest
from hal.verify.verifier import Verifier

if TYPE_CHECKING:
    from hal.graph import Graph


class Trial:
    """Copies of a call's inputs, and what eager PyTorch does with them."""

    def __init__(self, target: Target, snapshot: Snapshot, call: Call, batching: Batching | None) -> None:
        self.target = target
        self.snapshot = snapshot
        self.call = call
        self.form = call.form
        self.batching = batching
        with stage("eager"):
            _refuse_weightless(snapshot)
            refuse_exotic(call)
            self.inputs = [plain(tensor).clone(memory_format=torch.contiguous_format) for tensor in call.tensors]
            self.examples = self.micro_batches(self.inputs)[0]
            self.probe = probe(snapshot.reference, call.form, self.examples)
            loss = 0 if snapshot.training is None else find_loss(self.probe.outcome.names, self.probe.results)
            self.layout = Layout(call.form, self.probe.outcome, self.inputs, loss)
            self._refuse_unfollowable_writes()

    def request(self, snapshot: Snapshot | None = None) -> Request:
        """A request to compile this signature."""
        return make_request(self.target, snapshot or self.snapshot, self.layout)

    def verifier(self, expected: Sequence[Tensor] | None = None) -> Verifier:
        """Eager's side of verification, with results that are `expected` if those are known."""
        if expected is None:
            expected = self.probe.results if self.batching is None else self.eager(self.inputs, None)
        weights = [slot.tensor for slot in slots(self.snapshot.reference).values()]
        dtypes = [tensor.dtype for tensor in (*weights, *self.inputs)]
        config, own = self.target.config, coarsest(dtypes)
        working = own if config.precision is None else coarsest([own, getattr(torch, config.precision)])
        return Verifier(
            eager=self.eager,
            examples=self.inputs,
            expected=expected,
            input_names=self.form.tensor_names(),
            output_names=self.probe.outcome.names,
            working=working,
            lowered=working != own,
            rtol=config.rtol,
            atol=config.atol,
            random=self.probe.random,
        )

    def eager(self, inputs: Sequence[Tensor], precision: torch.dtype | None) -> Sequence[Tensor]:
        """Eager's flat results, batched as the device batches."""
        module = self.probe.reference
        if precision is not None:
            model = converted(self.snapshot.reference, precision)
            module = FlatModule(model, self.form, self.probe.outcome, precision)
        results = [module.compute(batch) for batch in self.micro_batches(inputs)]
        return results[0] if self.batching is None else [self.batching.join(parts) for parts in zip(*results)]

    def micro_batches(self, inputs: Sequence[Tensor]) -> list[list[Tensor]]:
        """The inputs, cut as the device cuts them."""
        if self.batching is None or self.batching.factor == 1:
            return [list(inputs)]
        factor = self.batching.factor
        for name, tensor in zip(self.form.tensor_names(), inputs):
            size = len(tensor) if tensor.dim() else 0
            if size == 0 or size % factor:
                raise InputError(
                    f"the batch of {name}={spec_of(tensor)} is not a multiple of the config's batch factor, {factor}",
                    code="batch-size",
                    notes=[self.batching.explanation] if self.batching.explanation else [],
                    help=f"use a batch of {(size // factor + 1) * factor}, or lower the factor",
                )
        return [[tensor.chunk(factor)[index] for tensor in inputs] for index in range(factor)]

    def _refuse_unfollowable_writes(self) -> None:
        written, batching = self.probe.written, self.batching
        if self.snapshot.training is not None:
            tensors = self.snapshot.training.tensors
            refused = [name for name in written if isinstance(tensors[name], torch.nn.Parameter)]
            refused += [name for name in self.probe.reassigned if name in self.snapshot.buffers]
            why = "in training, where only buffers may change, and only in place"
        else:
            refused, why = written if batching and batching.factor > 1 else [], "when the batch is split"
        for index in self.probe.outcome.mutated if batching else ():
            if batching and batching.join([self.examples[index]] * batching.factor).shape != self.inputs[index].shape:
                refused, why = [self.form.tensor_names()[index]], "unless every micro-batch's results come back"
        if refused:
            raise IncompatibleConfigError(
                f"forward writes to {refused[0]}, which cannot be followed {why}",
                help="return the new value instead of writing it",
            )


def make_request(
    target: Target, snapshot: Snapshot, layout: Layout, known_graph: Callable[[], Graph] | None = None
) -> Request:
    """A request over a new shadow of the snapshot."""
    model, names = snapshot.for_backend(), layout.form.tensor_names()
    module = FlatModule(model, layout.form, layout.outcome, target.precision)

    def captured() -> Graph:
        from hal.graph.capturing import capture

        return capture(module, layout.inputs, names, target.plugin.decompositions())

    return target.request(
        model,
        inputs=tuple(layout.inputs),
        input_names=names,
        training=snapshot.training and replace(snapshot.training, loss=layout.loss),
        shared=snapshot.shared,
        _module=module,
        _graph=LazyGraph(known_graph or captured),
    )


def _refuse_weightless(snapshot: Snapshot) -> None:
    for name, slot in slots(snapshot.reference).items():
        if slot.tensor.is_meta:
            raise ModelLoadError(
                f"{name} is on the meta device, so the model cannot be run",
                help="load the weights; or, to check the config alone, give no inputs",
            )
