"""`gradients=True`: a forward that saves what its backward needs, and a backward for each set of results in use."""

from __future__ import annotations

from typing import Any, Mapping, NamedTuple, Sequence

import torch
from torch import Tensor

from hal.compiler.reference import Reference
from hal.compiler.routes import compile_and_verify
from hal.contract.executable import Executable
from hal.contract.request import Request
from hal.frontend.source import Source
from hal.frontend.tensors import plain
from hal.jobs.train.against_eager import AgainstEager
from hal.jobs.train.derived import DerivedVariant, derived_request
from hal.jobs.train.graphs.splitting import Backward, Split, Wanted
from hal.jobs.train.setup import detached_loss_error, losses
from hal.runtime.variant import Variant
from hal.verify.verdict import Verdict

Routes = Sequence["str | None"]


class Outcome(NamedTuple):
    """What a backward gives, by place: gradients, and the new values of the primals that it writes."""

    gradients: Mapping[int, Tensor]
    written: Mapping[int, Tensor]


class BackwardVariant(DerivedVariant):
    """For the grad_outputs of some results."""

    backward: Backward

    def outcome(
        self, saved: Sequence[Tensor], grad_outputs: Sequence[Tensor], current: Mapping[int, Tensor]
    ) -> Outcome:
        """Run the backward."""
        results = self.run(_arguments(self.backward, saved, grad_outputs, current))
        by_place = self.backward.gradients, self.backward.writes
        return Outcome(*({place: results[index] for place, index in each.items()} for each in by_place))


def _arguments(
    backward: Backward, saved: Sequence[Tensor], grad_outputs: Sequence[Tensor], current: Mapping[int, Tensor]
) -> list[Tensor]:
    return [*(saved[place] for place in backward.saved), *grad_outputs, *map(plain, current.values())]


class ForwardVariant(DerivedVariant):
    """`backwards` has None for results that reach no primal."""

    split: Split
    backwards: dict[Wanted, BackwardVariant | None]
    origin: tuple[Source, Routes]
    """What further backwards are compiled from: the caller's model may be in other modes by then."""

    def forward(self, primals: Sequence[Tensor], draws: Sequence[Tensor]) -> tuple[list[Tensor], list[Tensor]]:
        """The model's results, and what is saved."""
        arguments = [*(plain(primals[place]) for place in self.split.primals), *draws]
        results, count = self.run(arguments), len(self.split.joint.results)
        return results[:count], [*(arguments[place] for place in self.split.kept), *results[count:]]

    def add_backward(self, wanted: Wanted, against: AgainstEager | None = None) -> None:
        """Compile and verify a backward."""
        source, routes = self.origin
        if wanted not in self.backwards:
            against = against or AgainstEager(Reference(self._selection, source, self.call), self.split.joint)
            self.backwards[wanted] = backward = _Backward(against, self, wanted).compile(routes)
            if backward is not None:
                self.report.include(backward.report)

    def refreshed(self, source: Source) -> Variant | None:
        for wanted, backward in list(self.backwards.items()):
            successor: Any = backward and backward.refreshed(source)
            self.backwards[wanted] = successor
            if backward and not successor:
                del self.backwards[wanted]
        return super().refreshed(source)


def compile_passes(against: AgainstEager, routes: Routes) -> ForwardVariant:
    """Compile the forward, and the likeliest backward: that of the loss, or else of all results."""
    variant: ForwardVariant = _Forward(against, routes).compile()
    reference = against.reference
    names, differentiable = reference.results.names, against.joint.grad_outputs
    returned = [place for place in differentiable if names[place].startswith("output")]
    used = tuple(place for place in losses(names, reference.run.results) if place in differentiable) or tuple(returned)
    try:
        if reference.source.optimizer is not None and reference.results.loss not in used:
            raise detached_loss_error()
        variant.add_backward(Wanted(used), against)
    except BaseException:
        variant.retire()
        raise
    return variant


class _Forward:
    def __init__(self, against: AgainstEager, routes: Routes) -> None:
        self._against, self._split, self._routes = against, Split(against.joint), routes

    def compile(self) -> Any:
        reference, graph = self._against.reference, self._split.forward(self._against.names)
        primals, draws = self._against.arguments(self._against.examples)
        inputs = [*(primals[place] for place in self._split.primals), *draws]
        request = derived_request(reference.selection.request(reference.source), graph, inputs)
        return compile_and_verify(reference, request, self._routes, self)

    def variant(self, executable: Executable, request: Request) -> Variant:
        reference = self._against.reference
        names = [*reference.results.names, *["a saved value"] * len(self._split.values)]
        variant = ForwardVariant(reference, executable, request, names)
        variant.split, variant.backwards, variant.origin = self._split, {}, (reference.source, self._routes)
        return variant

    def verify(self, variant: ForwardVariant) -> Verdict:
        return self._against.verify_results(lambda primals, draws: variant.forward(primals, draws)[0])


class _Backward:
    def __init__(self, against: AgainstEager, forward: ForwardVariant, wanted: Wanted) -> None:
        self._against, self._forward, self._wanted = against, forward, wanted
        self._backward = forward.split.backward(wanted)
        generator, results = torch.Generator().manual_seed(0), against.reference.run.results
        self._grad_outputs = {
            place: torch.randn(results[place].shape, generator=generator, dtype=results[place].dtype, device="cpu").to(
                results[place].device
            )
            for place in wanted.used
        }

    def compile(self, routes: Routes) -> Any:
        if not (self._backward.gradients or self._backward.writes):
            return None
        reference = self._against.reference
        request = derived_request(reference.selection.request(reference.source), self._backward.graph, self._examples())
        return compile_and_verify(reference, request, routes, self)

    def variant(self, executable: Executable, request: Request) -> Variant:
        names = ["a gradient"] * len({*self._backward.gradients.values(), *self._backward.writes.values()})
        variant = BackwardVariant(self._against.reference, executable, request, names)
        variant.backward = self._backward
        return variant

    def verify(self, variant: BackwardVariant) -> Verdict:
        def run(primals: Sequence[Tensor], draws: Sequence[Tensor]) -> Outcome:
            return variant.outcome(*self._after_forward(primals, draws))

        against, wanted = self._against, self._wanted
        if self._backward.writes:
            against.verify_writes(
                lambda *given: run(*given).written, self._grad_outputs, wanted, [*self._backward.writes]
            )
        intermediates = [place for place in against.joint.intermediates if place not in wanted.used]
        places = intermediates if wanted.of_intermediates else against.function.tracked
        error = against.verify_gradients(lambda *given: run(*given).gradients, self._grad_outputs, wanted, places)
        return Verdict(gradient_error=error)

    def _after_forward(
        self, primals: Sequence[Tensor], draws: Sequence[Tensor]
    ) -> tuple[list[Tensor], list[Tensor], dict[int, Tensor]]:
        """What the backward takes: the saved tensors, the grad_outputs, and the primals that it writes."""
        results, saved = self._forward.forward(primals, draws)
        state = {place: results[result] for place, result in self._against.reference.results.carried}
        current = {place: state.get(place, primals[place]) for place in self._against.joint.writes}
        return saved, [*self._grad_outputs.values()], current

    def _examples(self) -> list[Tensor] | None:
        """Only fallback and bisection need real values, as they run the graph on them."""
        config = self._against.reference.selection.config
        if not (config.fallback or config.debug):
            return None
        with self._against.own_numbers():
            return _arguments(self._backward, *self._after_forward(*self._against.arguments(self._against.examples)))
