"""The plan: an IPU for every part of the model."""

from __future__ import annotations

import itertools
from dataclasses import dataclass, field
from typing import NamedTuple

from hal import HalError, HalWarning
from hal_ipu.config.settings import Settings
from hal_ipu.planning.serialization import Cut
from hal_ipu.planning.structure import Stack
from hal_ipu.planning.units import Unit
from hal_ipu.rehearsing.annotations import Block
from hal_ipu.rehearsing.rehearsal import Moment, Rehearsal


class Visit(NamedTuple):
    """The run enters a unit by calling this module: the unit's own module, or a descendant."""

    moment: int
    """How many modules were called before this visit."""
    unit: Unit
    module: str


@dataclass
class Plan:
    """Units in the order in which they run, or, before any input is known, in which the model lists them."""

    settings: Settings
    stacks: list[Stack]
    units: list[Unit]
    costs: dict[int, int]
    rehearsal: Rehearsal | None
    own_blocks: list[Block] = field(default_factory=list)
    """The blocks that the model is annotated with, in order. If there are any, hal places nothing."""
    counts: list[int] = field(default_factory=list)
    cuts: list[Cut] = field(default_factory=list)
    findings: list[HalError | HalWarning] = field(default_factory=list)

    @property
    def used_ipus(self) -> int:
        """IPUs of one replica, up to the last that holds something."""
        ipus = [ipu for unit in self.units for ipu in self.ipus_of(unit)]
        return 1 + max([*ipus, *(block.ipu for block in self.own_blocks)], default=0)

    @property
    def recomputes(self) -> bool:
        """Whether PopTorch recomputes activations in the backward pass, from checkpoints."""
        return self.settings.training and self.settings.pipelined and self.used_ipus > 1

    @property
    def reserved_ipus(self) -> int:
        """IPUs for all replicas. Hardware hands them out in powers of two."""
        return 1 << (self.used_ipus * self.settings.replicas - 1).bit_length()

    def ipus_of(self, unit: Unit) -> list[int]:
        """The IPUs that hold a unit: one, unless its shards are spread."""
        spread = [cut.ipus for cut in self.cuts if cut.name == unit.name and cut.ipus]
        return spread[0] if spread else [unit.ipu]

    def visits(self) -> list[Visit]:
        """Each time that the rehearsal went from one unit to another."""
        entries = {
            name: unit
            for unit in self.units
            if not unit.loose
            for name, module in unit.module.named_modules(prefix=unit.name)
            if name == unit.name or (unit.tensors and any(True for _ in (*module.parameters(), *module.buffers())))
        }
        calls = enumerate(self.rehearsal.calls if self.rehearsal else ())
        inside = (Visit(moment, entries[name], name) for moment, name in calls if name in entries)
        return [next(run) for _, run in itertools.groupby(inside, lambda visit: visit.unit)]

    def ipu_at(self, moment: Moment) -> int:
        """The IPU that is at work at a point in the rehearsal."""
        if self.own_blocks:
            return self.own_blocks[moment.blocks - 1].ipu if moment.blocks else 0
        earlier = [visit.unit for visit in self.visits() if visit.moment < moment.calls]
        return self.ipus_of(earlier[-1])[-1] if earlier else 0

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
        if self.own_blocks:
            ipus = [block.ipu for block in self.own_blocks]
        elif self.rehearsal is not None:
            ipus = [ipu for visit in self.visits() for ipu in self.ipus_of(visit.unit)]
        else:  # Until the order is known, count the fewest stages that there can be.
            first = next((index for index, unit in enumerate(self.units) if unit.is_layer), 0)
            sure = (
                u for i, u in enumerate(self.units) if not u.loose and (i < first or u.is_layer or not u.is_embedding)
            )
            ipus = [ipu for unit in sure for ipu in self.ipus_of(unit)]
        return [ipu for ipu, _ in itertools.groupby([0, *ipus])]
