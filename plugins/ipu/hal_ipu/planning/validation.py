"""Every problem with a request, and the plan as a table."""

from __future__ import annotations

import itertools
import re
from dataclasses import replace
from typing import Iterator

import torch

from hal import ConfigError, HalError, HalWarning
from hal.plugin import Finding, Request, Table, Training
from hal_ipu.config.options import MAX_IPUS
from hal_ipu.config.settings import Settings, device_of, inconsistencies, settings_for, settings_of
from hal_ipu.config.unapplied import Circumstances, unapplied
from hal_ipu.errors import IncompatibleIPUConfigError
from hal_ipu.planning.memory import capacity, in_mib
from hal_ipu.planning.operators import own_backwards, unhandled
from hal_ipu.planning.plan import Plan
from hal_ipu.planning.planner import make_plan
from hal_ipu.planning.tensors import shared_buffers, spread_integers, tensor_problems
from hal_ipu.rehearsing.masks import FINITE_MASK
from hal_ipu.rehearsing.rehearsal import is_half, rehearse
from hal_ipu.rehearsing.rewriting import Rewrites

_ESTIMATE = "A lower bound: code, activations and temporaries come on top, so it can prove a 'no' but never a 'yes'."
_OPTIMIZERS = (torch.optim.SGD, torch.optim.Adam, torch.optim.AdamW, torch.optim.RMSprop)


def validate(request: Request) -> Iterator[Finding]:
    """Every finding that needs no SDK."""
    settings, device = settings_of(request), device_of(request)
    mistakes = list(inconsistencies(settings))
    yield from mistakes
    others = inconsistencies(settings_for(request.options, not settings.training))
    yield from (other for other in others if all(other.message != mistake.message for mistake in mistakes))
    refused = list(tensor_problems(request))
    yield from refused
    if request.training is not None:
        yield from _optimizer_problems(request.training, settings)

    rehearsal = rehearse(request, settings) if request.inputs is not None and not refused else None
    plan = make_plan(request.model, _repaired(settings), request.training, rehearsal)
    facts = is_half(request.model), bool(plan.own_blocks), plan.recomputes
    trains_too = request.lasting.setdefault("trains", settings.training)  # A step's evaluation comes after it.
    yield from unapplied(
        settings, Circumstances(request.config, device, *facts), other_mode=settings.training or not trains_too
    )
    yield from plan.findings
    yield from _size_problems(plan, device)
    if not any(finding.code == "layers-per-ipu" and isinstance(finding, HalError) for finding in plan.findings):
        yield from _pipeline_problems(plan)
        yield from _memory_problems(plan)
        yield _table(plan)
    yield from shared_buffers(request.model, rehearsal)
    if rehearsal is not None:
        yield from _rewrite_warnings(rehearsal.rewrites)
        yield from unhandled(rehearsal.operators)
        yield from own_backwards(rehearsal.own_backwards, device)
        yield from spread_integers(request.model, plan, rehearsal)


def _rewrite_warnings(rewrites: Rewrites) -> Iterator[HalWarning]:
    if rewrites.attention:
        message = "PopTorch has no handler for fused attention, so hal's own copy of the model takes eager attention"
        yield HalWarning(message, code="rewritten")
    if rewrites.masks:
        message = f"masks can overflow float16, so hal's own copy of the model takes finite ones: {FINITE_MASK:,.0f}"
        yield HalWarning(message, code="rewritten")


def _repaired(settings: Settings) -> Settings:
    """Settings whose lists agree, so that planning can find further problems."""
    layers = settings.layers_per_ipu
    ipus = len(layers) if layers not in (None, [-1]) and layers else settings.ipus
    embedding, projection = (
        cut if cut.splits is None or len(cut.splits) == ipus else cut._replace(splits=None)
        for cut in (settings.embedding, settings.projection)
    )
    return replace(settings, ipus=ipus, embedding=embedding, projection=projection)


def _optimizer_problems(training: Training, settings: Settings) -> Iterator[HalError]:
    optimizer = training.optimizer
    kind = type(optimizer)
    if kind not in _OPTIMIZERS and not kind.__module__.startswith("poptorch."):
        yield ConfigError(
            f"PopTorch runs the update on the device, so it cannot use a {kind.__name__}",
            code="not-supported",
            help="use torch.optim's SGD, Adam, AdamW or RMSprop, or a class from poptorch.optim",
        )
    if settings.options.max_grad_norm and (isinstance(optimizer, torch.optim.RMSprop) or kind.__name__ == "LAMB"):
        message = f"PopTorch's {kind.__name__} cannot clip gradients"
        yield ConfigError(message, code="not-supported", help="remove max_grad_norm, or use SGD, Adam or AdamW")
    if any(group.get("dampening") and group.get("momentum") for group in optimizer.param_groups):
        message = "PopTorch dampens SGD's first step too, which torch does not"
        yield ConfigError(message, code="not-supported", help="remove dampening from the optimizer")
    for setting in ("amsgrad", "maximize"):
        if any(group.get(setting) for group in optimizer.param_groups):
            yield ConfigError(
                f"PopTorch has no {setting}=True", code="not-supported", help="remove it from the optimizer"
            )


def _size_problems(plan: Plan, device: str) -> Iterator[Finding]:
    replicas, key = plan.settings.replicas, plan.settings.keys["replication_factor"]
    total, launch = plan.used_ipus * replicas, plan.settings.launch
    if launch is not None and plan.used_ipus > launch.ipus_per_replica:
        message = f"a replica needs {plan.used_ipus} IPUs, and poprun gives each {launch.ipus_per_replica}"
        remedy = f"start poprun with --ipus-per-replica {1 << (plan.used_ipus - 1).bit_length()}"
        yield IncompatibleIPUConfigError(message, code="ipu-count", help=remedy)
    sum_of = f"{plan.used_ipus} IPUs times {key}={replicas} is {total}"
    if total > MAX_IPUS:
        remedy = f"use {key}={MAX_IPUS // plan.used_ipus} or less"
        yield IncompatibleIPUConfigError(f"{sum_of}, past the limit of {MAX_IPUS}", code="ipu-count", help=remedy)
    elif total != plan.reserved_ipus:
        message = f"{sum_of}, but hardware reserves a power of two: {plan.reserved_ipus - total} will be idle"
        yield HalWarning(message, code="ipu-count", help=f"spread the job over {plan.reserved_ipus} IPUs")
    if device == "model" and replicas > 1:
        yield ConfigError("the IPU Model cannot replicate", code="not-supported", help=f"use {key}=1, or the emulator")


def _pipeline_problems(plan: Plan) -> Iterator[HalError]:
    settings, stages = plan.settings, plan.stages()
    key, given, least = settings.keys["device_iterations"], settings.iterations, len(stages)
    if settings.training:
        key, given, least = "gradient_accumulation_steps", settings.accumulation, 2 * len(stages) - 1
    if settings.pipelined and given < least:
        yield IncompatibleIPUConfigError(
            f"{key}={given} cannot fill a pipeline of {len(stages)} stages, which needs at least {least}",
            code="pipeline-depth",
            notes=[f"a micro-batch visits IPUs {', '.join(map(str, stages))}"],
            help=f'use {key}={least} or more, or execution="sharded"',
        )


def _memory_problems(plan: Plan) -> Iterator[HalError]:
    limit = capacity(plan.settings.options.ipu_version)
    for ipu, load in enumerate(plan.loads()):
        if load > limit:
            held = "weights and optimizer state" if plan.settings.training else "weights"
            yield IncompatibleIPUConfigError(
                f"IPU {ipu} cannot fit its {held}: they need {in_mib(load)}, and its memory is {in_mib(limit)}",
                code="ipu-memory",
                notes=[f"this estimate is {_ESTIMATE[0].lower()}{_ESTIMATE[1:-1]}"],
                help=memory_advice(plan),
            )


def memory_advice(plan: Plan) -> str:
    """What would lighten the fullest IPU."""
    settings, loads = plan.settings, plan.loads()
    fullest = loads.index(max(loads))
    steps = [
        f'move layers off IPU {fullest} ({in_mib(max(loads))} of weights) or add IPUs, as layers_per_ipu="auto" does'
    ]
    if any(tensor.dtype == torch.float32 for unit in plan.units for tensor in unit.tensors):
        steps.append('set precision="float16"')
    if settings.training and not settings.options.optimizer_state_offchip:
        steps.append("set optimizer_state_offchip=true")
    return "; or ".join(steps)


def _table(plan: Plan) -> Table:
    limit = capacity(plan.settings.options.ipu_version)
    rows: list[list[str | int | float]] = []
    for ipu, load in enumerate(plan.loads()):
        names = [unit.name for unit in plan.units if ipu in plan.ipus_of(unit) and not unit.loose]
        rows.append([ipu, _in_ranges(names), load, load / limit])
    settings = plan.settings
    title = (
        f"Plan: layers_per_ipu={plan.counts}, {'pipelined' if settings.pipelined else 'sharded'},"
        f" {settings.replicas} replica{'s' * (settings.replicas > 1)}, batch factor {settings.batch_factor}"
    )
    return Table(title, ["IPU", "modules", "bytes", f"of {in_mib(limit)}"], rows, _ESTIMATE)


def _in_ranges(names: list[str]) -> str:
    """Names with their numbers as ranges, such as "embeddings, layer.0-5"."""

    def run_of(entry: tuple[int, str]) -> object:
        match = re.fullmatch(r"(.*?\.|)([0-9]+)", entry[1])
        return (match[1], int(match[2]) - entry[0]) if match else entry

    runs = [[name for _, name in run] for _, run in itertools.groupby(enumerate(names), run_of)]
    return ", ".join(run[0] if len(run) == 1 else f"{run[0]}-{run[-1].rpartition('.')[2]}" for run in runs)
