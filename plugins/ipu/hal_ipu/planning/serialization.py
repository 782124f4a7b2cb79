"""Which embedding and which projection are serialized: split into shards that are computed in turn."""

from __future__ import annotations

from typing import NamedTuple

from torch import nn

from hal import HalError
from hal_ipu.config.settings import Serialization, Settings
from hal_ipu.errors import IncompatibleIPUConfigError
from hal_ipu.planning.hints import Hint
from hal_ipu.planning.units import Unit


class Cut(NamedTuple):
    """One module that is split into `factor` shards."""

    name: str
    unit: str
    factor: int
    mode: str
    """PopTorch's serialization mode for a product, or "rows" to make each run of rows a module of its own."""
    home: int | None = None
    ipus: list[int] | None = None
    """The IPU of each shard, if the shards are spread."""


class _Found(NamedTuple):
    name: str
    unit: Unit
    module: nn.Embedding | nn.Linear


def find_cuts(units: list[Unit], settings: Settings, hint: Hint) -> tuple[list[Cut], list[HalError]]:
    """The cuts that the settings ask for, and the problems with them."""
    found = [
        _Found(name, unit, module)
        for unit in units
        if not unit.loose and (not unit.is_layer or unit is units[-1] or unit.is_embedding)
        for name, module in unit.module.named_modules(prefix=unit.name)
        if isinstance(module, (nn.Embedding, nn.Linear))
    ]
    cuts: dict[str, Cut] = {}
    problems: list[HalError] = []
    for kind, asked in ((nn.Embedding, settings.embedding), (nn.Linear, settings.projection)):
        if asked.factor > 1 or asked.splits:
            try:
                cuts.update({cut.name: cut for cut in _cuts(found, kind, asked, hint)})
            except IncompatibleIPUConfigError as problem:
                problems.append(problem)
    return list(cuts.values()), problems


def _cuts(found: list[_Found], kind: type[nn.Module], asked: Serialization, hint: Hint) -> list[Cut]:
    candidates = [entry for entry in found if isinstance(entry.module, kind)]
    if not candidates:
        raise _problem(f"{asked.key} is set, but the model has no nn.{kind.__name__} outside its layers", "remove it")
    target = max(candidates, key=lambda entry: len(entry.module.weight))
    rows, columns = target.module.weight.shape
    sharing = [entry for entry in found if entry.module.weight is target.module.weight]
    ipus = [ipu for ipu, count in enumerate(asked.splits or ()) for _ in range(count)]
    home, spread = ipus[0] if ipus else None, len(set(ipus)) > 1
    if spread and len(sharing) > 1:
        raise _problem(
            f"{asked.key} spreads {target.name} over several IPUs, but it is tied to another module",
            "put all its parts on one IPU",
        )
    # A table that a head shares must stay whole, so the head's product is what is serialized.
    heads = [entry for entry in sharing if isinstance(entry.module, nn.Linear) and not spread]
    by_columns = heads and (kind is nn.Linear or hint.any_factor) and columns % asked.factor == 0
    if rows % asked.factor and not by_columns and not (hint.any_factor and not heads and asked.factor <= rows):
        divisors = [str(factor) for factor in range(2, min(rows, 100) + 1) if rows % factor == 0]
        raise _problem(
            f"{asked.key} asks for {asked.factor} parts, which does not divide the {rows} rows of {target.name}",
            f"use a number of parts from: {', '.join(divisors[:8] or ['1'])}",
        )
    if heads:
        mode = "ReducingDim" if rows % asked.factor else "OutputChannels"
        return [Cut(head.name, head.unit.name, asked.factor, mode, home) for head in heads]
    for entry in sharing:
        for setting in (each for each in ("max_norm", "scale_grad_by_freq") if getattr(entry.module, each, None)):
            raise _problem(f"{asked.key} cannot cut {entry.name}, which has {setting} set", "remove one or the other")
    if spread and target.name != target.unit.name:
        raise _problem(
            f"{asked.key} spreads {target.name} over several IPUs, apart from the rest of {target.unit.name}",
            f"make it a unit of its own with placement={{{target.name!r}: {home}}}",
        )
    return [Cut(e.name, e.unit.name, asked.factor, "rows", home, ipus if spread else None) for e in sharing]


def _problem(message: str, help: str) -> IncompatibleIPUConfigError:
    return IncompatibleIPUConfigError(message, code="serialization", help=help)
