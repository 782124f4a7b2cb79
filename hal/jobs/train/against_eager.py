"""A model's joint graph, and eager PyTorch's side of it, with dropout's masks held equal."""

from __future__ import annotations

from contextlib import nullcontext
from dataclasses import replace
from typing import Any, Callable, Mapping, Sequence

import torch
from torch import Tensor

from hal.compiler.reference import Reference
from hal.frontend.isolation import PrivateRng, private_rng, reseed
from hal.frontend.tensors import plain
from hal.heap import release_memory
from hal.jobs.train.graphs.joint import Joint, trace_joint
from hal.jobs.train.graphs.splitting import Wanted
from hal.jobs.train.judging import Gradients, verify_gradients
from hal.jobs.train.side_effects import refuse_python_side_effects
from hal.jobs.train.source import Function, TrainableSource, plain_kernels
from hal.verify.precisions import Widening
from hal.verify.tolerance import TOLERANCES
from hal.verify.verdict import Verdict

Run = Callable[[Sequence[Tensor], Sequence[Tensor]], Sequence[Tensor]]
"""From the primals and the draws to a program's results."""

RunBackward = Callable[[Sequence[Tensor], Sequence[Tensor]], Mapping[int, Tensor]]
"""From the primals and the draws to gradients or written values, by place."""

_UNCOMPARED = "its random numbers depend on values, so only shapes and dtypes were compared"


class AgainstEager:
    """For one signature of a model that trains. Without a `joint`, it traces one."""

    def __init__(self, reference: Reference, joint: Joint | None = None) -> None:
        self.reference, self.examples = reference, reference.call.tensors
        self.function = self._function(reference.selection.precision)
        self.names = self.function.names
        if joint is None:
            refuse_python_side_effects(self.function, self.examples, reference.run.uses_rng)
            primals = self.function.primals(self.examples, self.function.tracked)
            joint = trace_joint(self.function, primals, reference.selection.plugin.decompositions())
        self.joint = joint
        self._verifier = replace(reference.verifier(), random=self.joint.draws_by_itself, seeded=None)

    def arguments(self, inputs: Sequence[Tensor], seed: int = 0) -> tuple[list[Tensor], list[Tensor]]:
        """The primals, and the numbers that eager draws after this seed."""
        reseed(seed)
        with PrivateRng():
            return self.function.primals(inputs), [draw() for draw in self.joint.draws.values()]

    def verify_results(self, run: Run) -> Verdict:
        """The model's own come first among the program's."""
        count = len(self.joint.results)
        with plain_kernels(), self.own_numbers():
            verdict = self._verifier.verify(lambda inputs: run(*self.arguments(inputs))[:count])
        return replace(verdict, reason=_UNCOMPARED) if self._verifier.random else verdict

    def verify_gradients(
        self, run: RunBackward, grad_outputs: Mapping[int, Tensor], wanted: Wanted, places: Sequence[int]
    ) -> float | None:
        """Of the primals or intermediates at `places`. Returns the largest error, if they can be compared."""

        def eager(inputs: Sequence[Tensor], seed: int, precision: torch.dtype | None) -> Mapping[int, Tensor]:
            return self._eager_backward(inputs, seed, precision, grad_outputs, wanted, places)[0]

        names = self.reference.results.names if wanted.of_intermediates else self.names
        return self._verify(run, [f"the gradient of {name}" for name in names], eager)

    def verify_writes(
        self, run: RunBackward, grad_outputs: Mapping[int, Tensor], wanted: Wanted, places: Sequence[int]
    ) -> None:
        """The values that the backward leaves in the primals at `places`."""

        def eager(inputs: Sequence[Tensor], seed: int, precision: torch.dtype | None) -> Mapping[int, Tensor]:
            held = self._eager_backward(inputs, seed, precision, grad_outputs, wanted, self.function.tracked)[1]
            return {place: held[place] for place in places}

        self._verify(run, [f"what the backward writes to {name}" for name in self.names], eager)

    def own_numbers(self) -> Any:
        """Around a program, which must not draw the caller's."""
        return private_rng(enabled=self.joint.draws_by_itself)

    def _verify(
        self, run: RunBackward, names: Sequence[str], eager: Callable[..., Mapping[int, Tensor]]
    ) -> float | None:
        def named(tensors: Mapping[int, Tensor]) -> Gradients:
            return {names[place]: plain(tensor) for place, tensor in tensors.items()}

        if self._verifier.random:
            return None
        return verify_gradients(
            self._verifier, lambda *case: named(run(*self.arguments(*case))), lambda *case: named(eager(*case))
        )

    def _eager_backward(
        self,
        inputs: Sequence[Tensor],
        seed: int,
        precision: torch.dtype | None,
        grad_outputs: Mapping[int, Tensor],
        wanted: Wanted,
        places: Sequence[int],
    ) -> tuple[dict[int, Tensor], dict[int, Tensor]]:
        """The gradients at `places`; and the model's tensors afterwards."""
        release_memory()  # What the program's runs have left would come on top of eager's peak.
        function = self._function(precision)
        primals = function.primals(inputs, function.tracked)
        for place in self.joint.writes:  # They lie in the caller's memory.
            primals[place] = primals[place].detach().clone().requires_grad_(place in function.tracked)
        widening = (
            Widening(precision) if precision and TOLERANCES[precision] < TOLERANCES[self._verifier.computed] else None
        )
        reseed(seed)
        with torch.enable_grad(), plain_kernels():
            with private_rng(enabled=self.reference.run.uses_rng), widening or nullcontext():
                bound = function.bound(primals)
                results = bound.compute()
            for place in wanted.complete:
                results[place].register_hook(grad_outputs[place].type_as)
            outputs = bound.converted(results)
            sources = [(results if wanted.of_intermediates else primals)[place] for place in places]
            found = torch.autograd.grad(
                [outputs[place] for place in grad_outputs], sources, [*grad_outputs.values()], allow_unused=True
            )
        return {place: each for place, each in zip(places, found) if each is not None}, bound.held()

    def _function(self, precision: torch.dtype | None) -> Function:
        source = self.reference.source
        assert isinstance(source, TrainableSource)
        return Function(source, self.reference.call, self.reference.results, precision)
