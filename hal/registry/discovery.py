"""Listing devices, and choosing one by name."""

from __future__ import annotations

import re

from hal.contract.records import Device
from hal.errors import ConfigError, HalError, UnavailableError, suggest
from hal.registry.calls import Plugin
from hal.registry.loading import registry
from hal.registry.timeouts import TimedCall

NO_DEVICE = "-"


def devices() -> list[Device]:
    """Every backend's devices. A backend with none, and a plugin that failed to load, gets a row with why."""
    loaded = registry()
    probes = [(plugin, TimedCall(plugin.devices)) for _, plugin in sorted(loaded.backends.items())]
    rows = []
    for plugin, probe in probes:
        try:
            rows += _finish(plugin, probe)
        except HalError as error:
            rows.append(_unavailable(plugin.backend.name, error))
    return rows + [_unavailable(fault.name, fault.error()) for fault in loaded.faults]


def choose_device(plugin: Plugin, name: str | None) -> Device:
    """The named device, or else the first real one.

    Raises `ConfigError` for a name that no machine would have, and `UnavailableError` for one this lacks.
    """
    backend = plugin.backend
    try:
        found = _finish(plugin, TimedCall(plugin.devices))
    except UnavailableError:
        if name is not None and backend.device_kinds:
            _check_spelling(plugin, name, [])
        raise
    if name is None:
        real = [d for status in ("ready", "busy", "unavailable") for d in found if d.status == status]
        if real:
            return real[0]
        problem = f"the {backend.name} backend has no real device here"
    else:
        matches = [d for d in found if d.name.lower() == name or f"{d.name}:0".lower() == name]
        matches = matches or [d for d in found if d.name.lower().partition(":")[0] == name]
        if matches:
            return min(matches, key=lambda device: device.status != "ready")
        _check_spelling(plugin, name, found)
        problem = f"the {backend.name} backend has no device {name!r} here"
    usable = [device.name for device in found if device.status != "unavailable"]
    raise UnavailableError(
        problem,
        code="no-device",
        help=f"name one of: {', '.join(usable)}" if usable else "`hal devices` says what is missing",
        backend=backend.name,
        stage="availability",
    )


def assert_usable(device: Device) -> None:
    """Raise if the device's own row says that it cannot be used."""
    if device.status in ("busy", "unavailable"):
        raise UnavailableError(
            f"the device {device.name!r} is {device.status}: {device.reason or 'the backend gave no reason'}",
            code="device-busy" if device.status == "busy" else "no-device",
            help=device.help or "choose another device from `hal devices`",
            backend=device.backend,
            stage="availability",
        )


def _check_spelling(plugin: Plugin, name: str, found: list[Device]) -> None:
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


def _finish(plugin: Plugin, probe: TimedCall[list[Device]]) -> list[Device]:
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
