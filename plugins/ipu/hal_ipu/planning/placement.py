"""Where the modules around the layers go."""

from __future__ import annotations

from typing import Iterator, Mapping, Sequence

from hal import HalError
from hal_ipu.errors import IncompatibleIPUConfigError
from hal_ipu.planning.hints import Hint, ends_with
from hal_ipu.planning.structure import first_calls
from hal_ipu.planning.units import Unit


def in_order(units: list[Unit], calls: Sequence[str] | None) -> list[Unit]:
    """The units in order of first call. A unit that is never called follows the unit listed before it."""
    moments = first_calls([unit.name for unit in units], calls or ())
    return [units[index] for index in sorted(range(len(units)), key=moments.__getitem__)]


def place(
    units: list[Unit], layer_ipus: Mapping[str, int], pins: Mapping[str, int], ipus: int, hint: Hint
) -> Iterator[HalError]:
    """Set each unit's IPU, and yield any problems."""
    for name, ipu in pins.items():
        if ipu >= ipus:
            yield IncompatibleIPUConfigError(
                f"placement puts {name} on IPU {ipu}, but a replica has {ipus} IPUs, numbered from 0",
                code="placement",
                help="use a lower IPU, or add IPUs to layers_per_ipu",
            )
    decided = {**layer_ipus, **{name: min(ipu, ipus - 1) for name, ipu in pins.items()}}
    for unit in units:
        around = [name for name in decided if f"{unit.name}.".startswith(f"{name}.")]
        pinned = [name for name in around if name in pins] or around
        unit.pinned = bool(pinned)
        unit.ipu = decided[max(pinned, key=len)] if pinned else 0
    for index, unit in enumerate(units):
        if not unit.pinned:
            unit.ipu = _natural_place(unit, units[:index], units[index + 1 :], ipus, hint)
    yield from _keep_ties_together(units)


def _natural_place(unit: Unit, before: list[Unit], after: list[Unit], ipus: int, hint: Hint) -> int:
    previous = next((other for other in reversed(before) if other.is_layer), None)
    following = next((other for other in after if other.is_layer), None)
    where = next((where for pattern, where in hint.places.items() if ends_with(unit.name, pattern)), None)
    if where is None:
        # A stack's closing norm is listed beside the stack, or in the same nn.Sequential as its layers.
        beside = previous is not None and unit.parent in (previous.parent, previous.parent.rpartition(".")[0])
        if previous is None or unit.is_embedding:
            where = "first"
        else:
            where = "previous" if following or (beside and "Norm" in type(unit.module).__name__) else "last"
    neighbour = {"previous": previous, "next": following}.get(where)
    return neighbour.ipu if neighbour else ipus - 1 if where == "last" else 0


def _keep_ties_together(units: list[Unit]) -> Iterator[HalError]:
    groups: list[list[Unit]] = []
    owners: dict[int, list[Unit]] = {}
    for unit in units:
        joined = [group for group in groups if any(owners.get(id(tensor)) is group for tensor in unit.tensors)]
        merged = [member for group in joined for member in group] + [unit]
        groups = [group for group in groups if not any(group is other for other in joined)] + [merged]
        owners.update({id(tensor): merged for member in merged for tensor in member.tensors})
    for group in (group for group in groups if len(group) > 1):
        pinned = [unit for unit in group if unit.pinned]
        apart = next((unit for unit in pinned if unit.ipu != pinned[0].ipu), None)
        if apart is not None:
            yield IncompatibleIPUConfigError(
                f"{pinned[0].name} on IPU {pinned[0].ipu} and {apart.name} on IPU {apart.ipu} share weights",
                code="tied-weights",
                help="put them on one IPU",
            )
        # A table that others share follows the first of them that is looked up, or else the first of all.
        called = [unit for unit in group if unit.is_embedding and unit.ipu]
        home = (pinned or called or group)[0].ipu
        for unit in group:
            if not unit.pinned and unit.ipu != home:
                _bring_home(unit, units, home)


def _bring_home(unit: Unit, units: list[Unit], home: int) -> None:
    """Move a tied output head, with the modules that lead up to the head, as one stage."""
    index = units.index(unit)
    leading = []
    for other in reversed(units[:index]):
        if other.pinned or other.loose or other.parent != unit.parent or other.ipu != unit.ipu:
            break
        leading.append(other)
    while leading and "Norm" in type(leading[-1].module).__name__:  # That is the stack's own closing norm.
        leading.pop()
    for member in (unit, *leading):
        member.ipu = home
