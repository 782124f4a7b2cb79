"""`training=True`: the forward, the backward and the update as one program."""

from __future__ import annotations

from typing import Any, Callable, Mapping, Sequence

import torch
from torch import Tensor
from torch.optim import Optimizer

from hal.compiler.routes import compile_and_verify
from hal.contract.executable import Executable
from hal.contract.request import Request
from hal.errors import VerificationError
from hal.frontend.tensors import blank, plain
from hal.heap import release_memory
from hal.jobs.train.against_eager import AgainstEager
from hal.jobs.train.derived import DerivedVariant, derived_request
from hal.jobs.train.graphs.splitting import Wanted
from hal.jobs.train.graphs.updating import Step, label, step_of
from hal.jobs.train.optimizers import Group, groups_of, rule_of, settings_table
from hal.jobs.train.setup import detached_loss_error
from hal.jobs.train.source import TrainableSource
from hal.runtime.variant import Variant
from hal.verify.tolerance import TOLERANCES, coarsest, numbers
from hal.verify.verdict import Verdict

_STEPS = 3
"""The update is verified as if this many steps had been taken."""
_SAMPLED = 2**16
_LEAST_RATE = 0.01
"""The least learning rate to verify with: a smaller one would hide the update in the weights' rounding."""


class StepVariant(DerivedVariant):
    """See `Step`."""

    step: Step
    draw: Sequence[Callable[[], Tensor]]

    def advance(
        self,
        primals: Sequence[Tensor],
        draws: Sequence[Tensor],
        rows: Sequence[Sequence[float]],
        handles: Sequence[Any],
    ) -> tuple[list[Tensor], list[Any]]:
        """The model's results, and the next handles."""
        table = settings_table(rows, [primals[place] for place in self.step.trained])
        results = self.run([*(plain(primals[place]) for place in self.step.read), *draws, table, *handles])
        return results[: -len(handles)], results[-len(handles) :]


class WholeStep:
    """Compiles and verifies one signature's step."""

    def __init__(self, against: AgainstEager, optimizer: Optimizer) -> None:
        reference, source = against.reference, against.reference.source
        assert isinstance(source, TrainableSource) and reference.selection.device is not None
        self._against, self._optimizer = against, optimizer
        weights = {
            place: each for place, each in enumerate(source.weights.values(), len(against.examples)) if each.numel()
        }
        groups, device = groups_of(optimizer), reference.selection.device.name
        self._groups = {place: groups[id(each)] for place, each in weights.items() if id(each) in groups}
        rules = {place: rule_of(optimizer, group) for place, group in self._groups.items()}
        # One that lies on the device, and is current after each step, is read where it is.
        resident = {place for place, each in weights.items() if str(each.device) != device}
        resident.update(() if reference.selection.config.sync_weights else rules)
        step = step_of(against.joint, reference.results.loss, rules, resident, against.names)
        if step is None:
            raise detached_loss_error()
        self._step = step

    def request(self) -> Request:
        """The request to compile the step, with zeros as examples of the moments."""
        reference, step = self._against.reference, self._step
        primals, draws = self._against.arguments(self._against.examples)
        table = settings_table(self._revealing(), [primals[place] for place in step.trained])
        likes = [(primals[place], moment) for place, moment in step.carried]
        carried = [blank(like.shape, like.dtype, like.device) if moment else like for like, moment in likes]
        inputs = [*(primals[place] for place in step.read), *draws, table, *carried]
        first, count = len(inputs) - len(carried), len(reference.results.names)
        pairs = [(first + index, count + index) for index in range(len(carried))]
        return derived_request(reference.selection.request(reference.source), step.graph, inputs, pairs)

    def compile(self, routes: Sequence[str | None]) -> Variant:
        """On the first route that passes."""
        return compile_and_verify(self._against.reference, self.request(), routes, self)

    def variant(self, executable: Executable, request: Request) -> Variant:
        """See `Derived`."""
        reference = self._against.reference
        names = [*reference.results.names, *(label(self._against.names, each) for each in self._step.carried)]
        variant = StepVariant(reference, executable, request, names)
        variant.step, variant.draw = self._step, [*self._against.joint.draws.values()]
        return variant

    def verify(self, variant: StepVariant) -> Verdict:
        """The results; the gradients, which certain settings reveal; and the update that follows from those."""
        against, loss = self._against, self._against.reference.results.loss

        def revealed(primals: Sequence[Tensor], draws: Sequence[Tensor]) -> dict[int, Tensor]:
            handles = self._run(variant, primals, draws, self._revealing())[1]
            handles = {place: handles[place, None] for place in self._step.trained}
            return {place: variant.get(handles.pop(place)) for place in self._step.trained}

        verdict = against.verify_results(
            lambda primals, draws: self._run(variant, primals, draws, self._revealing())[0]
        )
        seed = {loss: torch.ones_like(against.reference.run.results[loss])}
        verdict.gradient_error = against.verify_gradients(revealed, seed, Wanted((loss,)), [*self._step.trained])
        if verdict.gradient_error is not None:
            primals, draws = against.arguments(against.examples)
            gradients = {place: _sample(each) for place, each in revealed(primals, draws).items()}
            verdict.update_error = self._verify_update(variant, primals, draws, gradients)
        return verdict

    def _revealing(self) -> list[list[float]]:
        return [rule.revealing() for rule in self._step.trained.values()]

    def _run(
        self, variant: StepVariant, primals: Sequence[Tensor], draws: Sequence[Tensor], rows: Sequence[Sequence[float]]
    ) -> tuple[list[Tensor], dict[Any, Any]]:
        release_memory()  # Each run has moments of its own.
        carried = self._step.carried
        handles = [variant.put(_moment(primals[place], name) if name else primals[place]) for place, name in carried]
        results, handles = variant.advance(primals, draws, rows, handles)
        return results, dict(zip(carried, handles))

    def _verify_update(
        self, variant: StepVariant, primals: Sequence[Tensor], draws: Sequence[Tensor], gradients: dict[int, Tensor]
    ) -> float:
        """Against PyTorch's own optimizer, on a sample of each parameter. Returns the largest share of a change."""
        groups = {place: {**group, "lr": max(float(group["lr"]), _LEAST_RATE)} for place, group in self._groups.items()}
        rows = [rule.settings(groups[place], _STEPS) for place, rule in self._step.trained.items()]
        handles, worst = self._run(variant, primals, draws, rows)[1], 0.0
        for place, rule in self._step.trained.items():
            weight = _sample(primals[place])
            before: dict[Any, Tensor] = {None: weight, **{name: _moment(weight, name) for name in rule.moments}}
            counter = rule.counter(_STEPS, groups[place], weight)
            for name, want in _in_pytorch(
                type(self._optimizer), groups[place], before, counter, gradients[place]
            ).items():
                got = _sample(variant.get(handles.pop((place, name))))
                worst = max(worst, _judge(got, want, before[name], label(self._against.names, (place, name))))
        return worst


def _sample(tensor: Tensor) -> Tensor:
    """Evenly spaced elements. The stride is odd, so that they do not all come from one column."""
    return tensor.flatten()[:: tensor.numel() // _SAMPLED | 1].clone()


def _moment(weight: Tensor, name: str) -> Tensor:
    """Made-up state that differs from moment to moment, and that keeps Adam from magnifying a gradient's rounding."""
    return weight.abs().mul_(0.1 / len(name)).add_(0.01)


def _in_pytorch(
    kind: Any, group: Group, before: Mapping[Any, Tensor], counter: Mapping[str, Tensor], gradient: Tensor
) -> dict[Any, Tensor]:
    after = {name: tensor.clone() for name, tensor in before.items()}
    after[None].grad = gradient.to(after[None].device)
    optimizer = kind([{**group, "params": [after[None]]}], lr=group["lr"])
    optimizer.state[after[None]].update({name: tensor for name, tensor in after.items() if name}, **counter)
    optimizer.step()
    return after


def _judge(got: Tensor, want: Tensor, before: Tensor, what: str) -> float:
    usable = numbers(want).isfinite()
    error, change, size = (
        float(numbers(each).where(usable, 0).norm()) for each in (got.to(want.device) - want, want - before, before)
    )
    rounding = 2 * torch.finfo(want.dtype).eps * size
    if not error <= TOLERANCES[coarsest([want.dtype])] * change + rounding:
        raise VerificationError(
            f"the update of {what} differs from PyTorch's by {error:.3g}, in a change of {change:.3g}",
            help="try another route or backend",
        )
    return error / change if change > rounding else 0.0
