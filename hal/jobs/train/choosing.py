"""Which programs a model that trains gets."""

from __future__ import annotations

from dataclasses import replace
from typing import Sequence

from hal.compiler.reference import Reference
from hal.jobs.train.against_eager import AgainstEager
from hal.jobs.train.derived import derived_request
from hal.jobs.train.graphs.splitting import Split, Wanted
from hal.jobs.train.optimizers import groups_of, obstacle
from hal.jobs.train.passes import compile_passes
from hal.jobs.train.source import state_places
from hal.jobs.train.step import WholeStep
from hal.runtime.variant import Variant


def compile_training(reference: Reference, routes: Sequence[str | None]) -> Variant:
    """A whole step, if there is an optimizer that can be compiled; or else a forward and a backward."""
    against, optimizer = AgainstEager(reference), reference.source.optimizer
    why = _why_in_pytorch(against)
    variant = (
        WholeStep(against, optimizer).compile(routes) if optimizer and not why else compile_passes(against, routes)
    )
    if optimizer is not None:
        variant.report.optimizer = f"{type(optimizer).__name__}, {f'in PyTorch: {why}' if why else 'compiled'}"
    return variant


def dry_run_training(reference: Reference, route: str | None) -> None:
    """Show the backend each graph that `compile_training` would."""
    against, optimizer, selection = AgainstEager(reference), reference.source.optimizer, reference.selection
    if optimizer and not _why_in_pytorch(against):
        requests = [WholeStep(against, optimizer).request()]
    else:
        split = Split(against.joint)
        graphs = split.forward(against.names), split.backward(Wanted(tuple(against.joint.grad_outputs))).graph
        requests = [derived_request(selection.request(reference.source), graph, None) for graph in graphs]
    for request in requests:
        selection.plugin.dry_run(replace(request, route=route))


def _why_in_pytorch(against: AgainstEager) -> str | None:
    source, call = against.reference.source, against.reference.call
    if source.optimizer is None:
        return None
    if against.joint.writes:
        return f"the backward writes to {against.names[min(against.joint.writes)]}"
    if inputs := [
        place for place in against.function.tracked if place < len(call.tensors) and place not in state_places(call)
    ]:
        return f"the input {against.names[inputs[0]]} requires a gradient"
    groups = groups_of(source.optimizer)
    written = [name for name, slot in source.state.items() if id(slot.tensor) in groups]
    return f"forward writes to {written[0]}" if written else obstacle(source.optimizer)
