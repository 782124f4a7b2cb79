"""`training=True`: the forward, the backward and the update as one program."""

from __future__ import annotations

from typing import Any, Callable, Iterator, Mapping, NamedTuple, Sequence

import torch
from torch import Tensor
from torch.optim import Optimizer

from hal.compiler.job import Job, Role, Trace
from hal.compiler.reference import Reference
from hal.errors import VerificationError
from hal.frontend.tensors import blank, plain, same_bits
from hal.heap import release_memory
from hal.jobs.train.against_eager import AgainstEager
from hal.jobs.train.graphs.splitting import Wanted
from hal.jobs.train.graphs.updating import Step, label, step_of
from hal.jobs.train.optimizers import Group, groups_of, rule_of, settings_table
from hal.jobs.train.setup import detached_loss_error
from hal.runtime.buffer import Buffer
from hal.runtime.variant import Variant
from hal.verify.tolerance import TOLERANCES, coarsest, numbers
from hal.verify.trials import Trial, Verdict

Settings = Sequence[Sequence[float]]
"""The optimizer's hyperparameters, as a row for each trained parameter."""

_STEPS = 3
"""The update is verified as if this many steps had been taken."""
_SAMPLED = 2**16
_LEAST_RATE = 0.01
"""The least learning rate to verify with: a smaller one would hide the update in the weights' rounding."""


class StepLayout(NamedTuple):
    """The layout of a step's variant."""

    step: Step
    draw: Sequence[Callable[[], Tensor]]
    """Each makes the random numbers of one argument."""


def step_job(against: AgainstEager, optimizer: Optimizer) -> Job:
    """The trained weights and their moments are donated, and frozen weights on another device are resident."""
    reference, groups = against.reference, groups_of(optimizer)
    every = enumerate(against.source.weights.values(), len(against.examples))
    weights = {place: weight for place, weight in every if weight.numel()}
    trained = {place: groups[id(weight)] for place, weight in weights.items() if id(weight) in groups}
    # A weight that lies on the device, and is current after each step, is read where it is.
    in_buffers = {place for place, weight in weights.items() if str(weight.device) != reference.selection.device_name}
    in_buffers.update(() if reference.selection.config.sync_weights else trained)
    rules = {place: rule_of(optimizer, group) for place, group in trained.items()}
    step = step_of(against.joint, reference.results.loss, rules, in_buffers, against.names)
    if step is None:
        raise detached_loss_error()

    def examples() -> list[Tensor]:
        primals, draws = against.arguments(against.examples)
        likes = [(primals[place], moment) for place, moment in step.donated]
        donated = [blank(like.shape, like.dtype, like.device) if moment else like for like, moment in likes]
        return [*_data(step, primals, draws, _revealing(step)), *donated, *(primals[place] for place in step.frozen)]

    def trials(reference: Reference, variant: Variant) -> Iterator[Trial]:
        return _StepTrials(against, variant, type(optimizer), trained).all()

    buffers = [Role.DONATED] * len(step.donated) + [Role.RESIDENT] * len(step.frozen)
    result_names = [*reference.results.names, *(label(against.names, each) for each in step.donated)]
    return Job(
        trials,
        roles=[Role.DATA] * (len(step.graph.input_names) - len(buffers)) + buffers,
        trace=Trace(step.graph, result_names, examples),
        hints={"atomic": True},
        layout=StepLayout(step, [*against.joint.draws.values()]),
    )


def run_step(
    variant: Variant, primals: Sequence[Tensor], draws: Sequence[Tensor], settings: Settings, buffers: Sequence[Buffer]
) -> list[Tensor]:
    """Update the donated buffers, and give the model's results. `buffers` has the donated and then the frozen ones."""
    step: Step = variant.layout.step
    return variant.run([*_data(step, primals, draws, settings), *buffers])[: -len(step.donated)]


def _data(step: Step, primals: Sequence[Tensor], draws: Sequence[Tensor], settings: Settings) -> list[Tensor]:
    table = settings_table(settings, [primals[place] for place in step.trained])
    return [*(plain(primals[place]) for place in step.read), *draws, table]


def _revealing(step: Step) -> Settings:
    """Hyperparameters under which each weight's new value is its gradient."""
    return [rule.revealing() for rule in step.trained.values()]


class _StepTrials:
    """The results; the gradients, which certain hyperparameters reveal; and the update that follows from those."""

    def __init__(self, against: AgainstEager, variant: Variant, kind: type, groups: Mapping[int, Group]) -> None:
        self._against, self._variant, self._optimizer_class, self._groups = against, variant, kind, groups
        self._step: Step = variant.layout.step

    def all(self) -> Iterator[Trial]:
        against, step, loss = self._against, self._step, self._against.reference.results.loss
        yield against.results_trial(lambda primals, draws: self._run(primals, draws, _revealing(step))[0])
        grad_outputs = {loss: torch.ones_like(against.reference.run.results[loss])}
        yield against.gradients_trial(self._gradients, grad_outputs, Wanted((loss,)), [*step.trained])
        if not against.joint.draws_by_itself:
            yield Trial(self._compare_update, is_seeded=False)

    def _run(
        self, primals: Sequence[Tensor], draws: Sequence[Tensor], settings: Settings
    ) -> tuple[list[Tensor], dict[Any, Buffer]]:
        """The model's results, and the donated buffers."""
        release_memory()  # Each run has moments of its own.
        owner, donated = self._variant.owner(), {}
        for place, name in self._step.donated:
            donated[place, name] = Buffer(_moment(primals[place], name) if name else primals[place])
            donated[place, name].to(owner)  # At once, so that the moments are not all in memory twice.
        frozen = {place: Buffer(primals[place]) for place in self._step.frozen}
        results = run_step(self._variant, primals, draws, settings, [*donated.values(), *frozen.values()])
        for place, buffer in frozen.items():
            if not same_bits(buffer.read().to(primals[place].device), primals[place]):
                message = f"a step changes {self._against.names[place]}, which is not trained"
                raise VerificationError(message, help="try another route or backend")
        return results, donated

    def _gradients(self, primals: Sequence[Tensor], draws: Sequence[Tensor]) -> dict[int, Tensor]:
        donated = self._run(primals, draws, _revealing(self._step))[1]
        donated = {place: donated[place, None] for place in self._step.trained}
        return {place: donated.pop(place).read() for place in self._step.trained}

    def _compare_update(self, seed: int) -> Verdict:
        """Against PyTorch's own optimizer, on a sample of each parameter. The error is a share of the change."""
        primals, draws = self._against.arguments(self._against.examples)
        gradients = {place: _sample(gradient) for place, gradient in self._gradients(primals, draws).items()}
        groups = {place: {**group, "lr": max(float(group["lr"]), _LEAST_RATE)} for place, group in self._groups.items()}
        settings = [rule.settings(groups[place], _STEPS) for place, rule in self._step.trained.items()]
        donated, worst = self._run(primals, draws, settings)[1], 0.0
        for place, rule in self._step.trained.items():
            weight = _sample(primals[place])
            before: dict[Any, Tensor] = {None: weight, **{name: _moment(weight, name) for name in rule.moments}}
            counter = rule.counter(_STEPS, groups[place], weight)
            after = _in_pytorch(self._optimizer_class, groups[place], before, counter, gradients[place])
            for name, expected in after.items():
                actual = _sample(donated.pop((place, name)).read())
                worst = max(worst, _judge(actual, expected, before[name], label(self._against.names, (place, name))))
        return Verdict(update_error=worst)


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
