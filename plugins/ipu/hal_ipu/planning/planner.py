"""Makes a plan: from the model's own annotations, from the config's counts, or by the weights' sizes."""

from __future__ import annotations

import itertools
from dataclasses import replace
from typing import Mapping, Sequence

from torch import nn

from hal import HalWarning
from hal.plugin import Training
from hal_ipu.config.options import MAX_IPUS
from hal_ipu.config.settings import Settings, for_part
from hal_ipu.errors import IncompatibleIPUConfigError
from hal_ipu.planning import counts, memory
from hal_ipu.planning.hints import ends_with, hint_for
from hal_ipu.planning.placement import in_order, place
from hal_ipu.planning.plan import Plan
from hal_ipu.planning.serialization import find_cuts
from hal_ipu.planning.structure import existing, find_stacks, modules_of
from hal_ipu.planning.units import Unit, find_units
from hal_ipu.rehearsing.annotations import Block, blocks_of_modules
from hal_ipu.rehearsing.rehearsal import Moment, Rehearsal

# "auto" adds IPUs until weights take at most this share of each, leaving the rest for code and activations.
_COMFORTABLE = 0.6


def make_plan(model: nn.Module, settings: Settings, training: Training | None, rehearsal: Rehearsal | None) -> Plan:
    """Plan a model. Raises if names in the config do not exist; other problems go in the plan's `findings`."""
    options, calls = settings.options, rehearsal.calls if rehearsal else None
    stacks = find_stacks(model, options.layers, calls)
    layers = [layer for stack in stacks for layer in stack.layers]
    modules, annotated = modules_of(model), blocks_of_modules(model)
    placed = {existing(name, modules, "placement"): ipu for name, ipu in options.placement.items()}
    apart = [name for name in modules for pattern in hint_for(model).apart if ends_with(name, pattern)]
    units = in_order(find_units(model, layers, [*placed, *apart, *filter(None, annotated)]), calls)
    own_blocks = rehearsal.blocks if rehearsal else [*annotated.values()]
    plan = Plan(settings, stacks, units, memory.tensor_costs(model, settings, training), rehearsal, own_blocks)
    if own_blocks:
        _follow_annotations(plan, model, annotated)
        return plan
    if "layers_per_ipu" not in options.model_fields_set and settings.ipus == 1 and options.ipus_per_replica is None:
        ipus = min(1 + max(placed.values(), default=0), MAX_IPUS)  # Placing by name alone is enough.
        chosen = [len(layers)] + [0] * (ipus - 1)
    else:
        chosen = _automatic(plan, model, layers) if settings.layers_per_ipu is None else _from_list(plan, len(layers))
    _assign(plan, model, layers, chosen)
    _follow_uncalled(plan)
    return plan


def _follow_annotations(plan: Plan, model: nn.Module, annotated: Mapping[str, Block]) -> None:
    """Each unit lies where its weights are first used; or, before a run, in the last block that is listed before it."""
    ipu = 0
    for unit in plan.units:
        moment = _first_use(plan, unit)
        unit.ipu = ipu = plan.ipu_at(moment) if moment else annotated[unit.name].ipu if unit.name in annotated else ipu
    plan.counts = [sum(unit.is_layer and unit.ipu == ipu for unit in plan.units) for ipu in range(plan.used_ipus)]
    whole = {name: getattr(plan.settings, name)._replace(splits=None) for name in ("embedding", "projection")}
    cuts, problems = find_cuts(plan.units, replace(plan.settings, **whole), hint_for(model))
    plan.cuts, plan.findings = cuts, [*problems]


def _follow_uncalled(plan: Plan) -> None:
    """No block can begin at a unit whose weights are only used from outside it."""
    visited = {visit.unit for visit in plan.visits()}
    for unit in (unit for unit in plan.units if unit not in visited):
        moment = _first_use(plan, unit)
        ipu, planned = plan.ipu_at(moment) if moment else unit.ipu, unit.ipu
        unit.ipu = ipu
        if ipu != planned and unit.pinned and not unit.loose:
            message = f"{unit.name} is never called, so its weights lie where they are used"
            help = "have forward call it, or a module inside it"
            plan.findings.append(
                HalWarning(f"{message}, on IPU {ipu} and not on IPU {planned}", code="placement", help=help)
            )


def _first_use(plan: Plan, unit: Unit) -> Moment | None:
    uses = plan.rehearsal.first_uses if plan.rehearsal else {}
    return min((uses[id(tensor)] for tensor in unit.tensors if id(tensor) in uses), default=None)


def _assign(plan: Plan, model: nn.Module, layers: Sequence[str], chosen: list[int]) -> None:
    hint = hint_for(model)
    plan.counts = chosen
    plan.cuts, problems = find_cuts(plan.units, plan.settings, hint)
    homes = {cut.unit: cut.home for cut in plan.cuts if cut.home is not None}
    layer_ipus = dict(zip(layers, (ipu for ipu, count in enumerate(chosen) for _ in range(count))))
    pins = {**homes, **plan.settings.options.placement}
    plan.findings += [*problems, *place(plan.units, layer_ipus, pins, len(chosen), hint)]


def _from_list(plan: Plan, layers: int) -> list[int]:
    """The config's counts; or, with the problem recorded, some that fit, so that planning can go on."""
    settings, options = plan.settings, plan.settings.options
    given, key = settings.layers_per_ipu or [-1], settings.keys["layers_per_ipu"]
    total = layers + (options.other_part_layers or 0)
    chosen = counts.expand(given, settings.ipus or 1, total)
    placed = sum(count for count in given if count != -1)
    having = " and ".join(f"{stack.name or 'the model'} has {len(stack.layers)}" for stack in plan.stacks)
    having += f", and the other part {options.other_part_layers}" if options.part else ""
    having += f", {total} in all" if len(plan.stacks) > 1 or options.part else ""
    message = f"{key}={given} places {'at least ' * (-1 in given)}{placed} layers, but {having or 'the model has 0'}"
    if chosen is None:
        chosen = counts.nearest_fit(given, total)
        remedy = f"use {key}={chosen}, or {[-1] * len(given)} to split evenly"
        plan.findings.append(IncompatibleIPUConfigError(message, code="layers-per-ipu", help=remedy))
    elif given not in ([-1], chosen) and len(chosen) == 1:
        message += "; all go on the one IPU"
        plan.findings.append(HalWarning(message, code="layers-per-ipu", help=f"use {key}={chosen}"))
    if options.part is None:
        return chosen
    plan.settings = for_part(settings, chosen, layers if options.part == "encoder" else total - layers)
    return plan.settings.layers_per_ipu or []


def _automatic(plan: Plan, model: nn.Module, layers: Sequence[str]) -> list[int]:
    sizes: list[int] = []
    seen: set[int] = set()
    for layer in layers:
        tensors = {id(t) for unit in plan.units if f"{unit.name}.".startswith(f"{layer}.") for t in unit.tensors}
        sizes.append(sum(plan.costs[tensor] for tensor in tensors - seen))
        seen |= tensors
    limit = _COMFORTABLE * memory.capacity(plan.settings.options.ipu_version)
    least = 1 + max(plan.settings.options.placement.values(), default=0)
    chosen: list[int] = []
    fullest = None
    for ipus in (
        [plan.settings.ipus] if plan.settings.ipus else [2**n for n in range(7) if 2**n >= min(least, MAX_IPUS)]
    ):
        # An even split shows where the other modules go; the layers then fill in around them.
        even = counts.nearest_fit([1] * ipus, len(layers))
        _assign(plan, model, layers, even)
        ends = list(itertools.accumulate(even))
        fixed = [load - sum(sizes[end - count : end]) for load, end, count in zip(plan.loads(), ends, even)]
        balanced = counts.balance(sizes, fixed)
        _assign(plan, model, layers, balanced)
        if fullest is not None and max(plan.loads()) >= fullest:
            break  # More IPUs do not help.
        chosen, fullest = balanced, max(plan.loads())
        if fullest <= limit:
            break
    plan.findings.clear()
    return chosen
