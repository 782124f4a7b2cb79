"""Listing devices, and choosing one by name."""

from __future__ import annotations

import re
from dataclasses import replace

from hal.contract.records import Device, Target
from hal.errors import ConfigError, HalError, HalWarning, UnavailableError, suggest
from hal.registry.calls import Plugin, TimedCall
from hal.registry.loading import registry

NO_DEVICE = "-"


def devices() -> list[Device]:
    """Every backend's devices. A backend without any, or a plugin that failed to load, gets a row with the reason."""
    loaded = registry()
    probes = [(plugin, TimedCall(plugin.devices)) for _, plugin in sorted(loaded.backends.items())]
    rows = []
    for plugin, probe in probes:
        try:
            rows += _probed_devices(plugin, probe)
        except HalError as error:
            rows.append(_unavailable(plugin.backend.name, error))
    return rows + [_unavailable(fault.name, fault.error()) for fault in loaded.faults]


def targets() -> list[Target]:
    """The machines that each backend can cross-compile for."""
    return [target for _, plugin in sorted(registry().backends.items()) for target in plugin.targets()]


def choose_target(plugin: Plugin, name: str) -> Target:
    """The target whose family the name begins with. The backend itself checks what follows a colon."""
    known, backend = plugin.targets(), plugin.backend.name
    for target in known:
        if target.family == name.partition(":")[0]:
            return target
    if known:
        help = suggest(name, [target.name for target in known])
        raise ConfigError(f"the {backend} backend has no target {name!r}", code="unknown-target", help=help)
    able = ", ".join(dict.fromkeys(target.backend for target in targets()))
    help = "remove target" + (f", or use a backend that takes one: {able}" if able else "")
    raise ConfigError(f"the {backend} backend cannot compile for another machine", code="not-supported", help=help)


def choose_device(plugin: Plugin, name: str | None) -> tuple[Device, list[HalWarning]]:
    """The named device; or else the first real one, with a warning for each better kind that cannot be used.

    Raises `ConfigError` for a name that no machine would have, and `UnavailableError` for one this lacks.
    """
    backend = plugin.backend

    def is_wanted(device: Device) -> bool:
        return device.status in ("ready", "run-only") and name in (None, device.name.lower())

    try:
        found = _probed_devices(plugin, TimedCall(plugin.devices, is_wanted))
    except UnavailableError:
        if name is not None and backend.device_kinds:
            _check_spelling(plugin, name, [])
        raise
    usable = ", ".join(device.name for device in found if device.status != "unavailable")
    if name is None:
        real = [d for status in ("ready", "run-only", "busy", "unavailable") for d in found if d.status == status]
        if real:
            return real[0], _skipped_warnings(found[: found.index(real[0])], real[0])
        problem = f"the {backend.name} backend has no real device here"
    else:
        matches = [d for d in found if d.name.lower() == name or f"{d.name}:0".lower() == name]
        matches = matches or [d for d in found if d.name.lower().partition(":")[0] == name]
        unnumbered = re.sub(":[0-9]+$", "", name)
        matches = matches or [d for d in found if d.status == "unavailable" and d.name.lower() == unnumbered]
        if matches:
            best = min(matches, key=lambda device: device.status not in ("ready", "run-only"))
            has_others = best.status == "unavailable" and best.help and usable
            return replace(best, help=f"{best.help}; or name one of: {usable}") if has_others else best, []
        _check_spelling(plugin, name, found)
        problem = f"the {backend.name} backend has no device {name!r} here"
    raise UnavailableError(
        problem,
        code="no-device",
        help=f"name one of: {usable}" if usable else "`hal devices` says what is missing",
        backend=backend.name,
        stage="availability",
    )


def assert_usable(device: Device) -> None:
    """Raise if the device's status says that it cannot be used."""
    if device.status in ("busy", "unavailable"):
        raise UnavailableError(
            f"the device {device.name!r} is {device.status}: {device.reason or 'the backend gave no reason'}",
            code="device-busy" if device.status == "busy" else "no-device",
            help=device.help or "choose another device from `hal devices`",
            backend=device.backend,
            stage="availability",
        )


def _skipped_warnings(better: list[Device], chosen: Device) -> list[HalWarning]:
    kind = chosen.name.partition(":")[0]
    return [
        HalWarning(
            f"the default device is {chosen.name}, since {device.name} is {device.status}: {device.reason}",
            code="no-device",
            help="; or ".join(filter(None, [device.help, f'name device="{chosen.name}"'])),
        )
        for device in better
        if device.status in ("busy", "unavailable") and device.name.partition(":")[0] != kind
    ]


def _check_spelling(plugin: Plugin, name: str, found: list[Device]) -> None:
    """Raise unless the name is a kind of device that the backend knows, with or without an index."""
    kinds = {*plugin.backend.device_kinds, *(device.name.lower().partition(":")[0] for device in found)}
    match = re.fullmatch(r"([^:]+)(:[0-9]+)?", name)
    if match is None or match[1] not in kinds:
        raise ConfigError(
            f"the {plugin.backend.name} backend has no device named {name!r}",
            code="unknown-device",
            help=suggest(name, [*kinds, *(device.name for device in found)]),
            backend=plugin.backend.name,
            stage="config",
        )


def _probed_devices(plugin: Plugin, probe: TimedCall[list[Device]]) -> list[Device]:
    try:
        found = probe.result()
    except Exception as error:
        raise plugin.translate(error, UnavailableError, "discovery")  # noqa: B904 - translate() sets the cause
    if not found:
        raise UnavailableError(
            f"the {plugin.backend.name} backend found no device",
            code="no-device",
            help="check that the hardware is attached and its driver is loaded",
            backend=plugin.backend.name,
            stage="discovery",
        )
    return found


def _unavailable(backend: str, error: HalError) -> Device:
    return Device(NO_DEVICE, "unavailable", reason=error.message, help=error.help, backend=backend)
