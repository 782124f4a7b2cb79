"""The plan: an IPU for every part of the model."""

from __future__ import annotations

import itertools
from dataclasses import dataclass, field
from typing import Sequence

from torch import nn

from hal import HalError, HalWarning
from hal.plugin import Training
from hal_ipu.config.options import MAX_IPUS
from hal_ipu.config.settings import Settings, for_part
from hal_ipu.errors import IncompatibleIPUConfigError
from hal_ipu.planning import counts, memory
from hal_ipu.planning.hints import hint_for
from hal_ipu.planning.placement import in_order, place
from hal_ipu.planning.serialization import Cut, find_cuts
from hal_ipu.planning.structure import Stack, existing, find_stacks, modules_of
from hal_ipu.planning.units import Unit, find_units

# "auto" adds IPUs until weights take at most this share of each, leaving the rest for code and activations.
_COMFORTABLE = 0.6


@dataclass
class Plan:
    """Units in the order in which they run, or, before any input is known, in which the model lists them."""

    settings: Settings
    stacks: list[Stack]
    units: list[Unit]
    costs: dict[int, int]
    calls: list[str] | None
    """The name of each module as it is called, if the model has been run."""
    counts: list[int] = field(default_factory=list)
    cuts: list[Cut] = field(default_factory=list)
    findings: list[HalError | HalWarning] = field(default_factory=list)

    @property
    def used_ipus(self) -> int:
        """IPUs of one replica, up to the last that holds something."""
        return 1 + max((ipu for unit in self.units for ipu in self.ipus_of(unit)), default=0)

    @property
    def reserved_ipus(self) -> int:
        """IPUs for all replicas. Hardware hands them out in powers of two."""
        return 1 << (self.used_ipus * self.settings.replicas - 1).bit_length()

    def ipus_of(self, unit: Unit) -> list[int]:
        """Where a unit lies: on one IPU, unless its parts are spread."""
        spread = [cut.ipus for cut in self.cuts if cut.name == unit.name and cut.ipus]
        return spread[0] if spread else [unit.ipu]

    def runs(self, unit: Unit) -> bool:
        """Whether the unit, or something in it, is called; assumed so before any input is known."""
        return not unit.loose and (
            self.calls is None or any(f"{name}.".startswith(f"{unit.name}.") for name in self.calls)
        )

    def loads(self) -> list[int]:
        """Bytes on each IPU. A tied tensor counts once."""
        loads = [0] * len(self.counts)
        seen: set[int] = set()
        for unit in self.units:
            size = sum(self.costs[id(tensor)] for tensor in unit.tensors if id(tensor) not in seen)
            seen.update(map(id, unit.tensors))
            for ipu in self.ipus_of(unit):
                loads[ipu] += size // len(self.ipus_of(unit))
        return loads

    def stages(self) -> list[int]:
        """The IPUs that one micro-batch passes through."""
        if self.calls is None:
            first = next((index for index, unit in enumerate(self.units) if unit.is_layer), 0)
            # Until the order is known, count the fewest stages that there can be.
            visited = [
                u for i, u in enumerate(self.units) if not u.loose and (i < first or u.is_layer or not u.is_embedding)
            ]
        else:
            by_name = {unit.name: unit for unit in self.units if not unit.loose}
            inside = {
                name: next((by_name[p] for p in _lineage(name) if p in by_name), None) for name in set(self.calls)
            }
            visited = [unit for unit, _ in itertools.groupby(map(inside.__getitem__, self.calls)) if unit is not None]
        return [ipu for ipu, _ in itertools.groupby([0, *(ipu for unit in visited for ipu in self.ipus_of(unit))])]


def make_plan(model: nn.Module, settings: Settings, training: Training | None, calls: list[str] | None) -> Plan:
    """Plan a model. Raises if names in the config do not exist; other problems go in the plan's `findings`."""
    options = settings.options
    stacks = find_stacks(model, options.layers)
    layers = [layer for stack in stacks for layer in stack.layers]
    modules = modules_of(model)
    placed = {existing(name, modules, "placement"): ipu for name, ipu in options.placement.items()}
    units = in_order(find_units(model, layers, placed), calls)
    plan = Plan(settings, stacks, units, memory.tensor_costs(model, settings, training), calls)
    if "layers_per_ipu" not in options.model_fields_set and settings.ipus == 1 and options.ipus_per_replica is None:
        ipus = min(1 + max(placed.values(), default=0), MAX_IPUS)  # Placing by name alone is enough.
        chosen = [len(layers)] + [0] * (ipus - 1)
    else:
        chosen = _automatic(plan, model, layers) if settings.layers_per_ipu is None else _from_list(plan, len(layers))
    _assign(plan, model, layers, chosen)
    return plan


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


def _lineage(name: str) -> list[str]:
    """A name, then those of the modules around it."""
    parts = name.split(".")
    return [".".join(parts[:depth]) for depth in range(len(parts), 0, -1)]
