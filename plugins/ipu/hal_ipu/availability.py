"""The backend's devices; and for each device that cannot be used, the reason and the remedy."""

from __future__ import annotations

import importlib
import importlib.util
import json
import os
import sys
from typing import Any, Callable

from hal import HalError, UnavailableError
from hal.plugin import Device, Workspace
from hal_ipu import probe
from hal_ipu.sdk.turns import held_ipus

_PROBE_SECONDS = 15
_REHEARSE = "; to rehearse without it, use the device 'emulator'"
_CHIPS = {1: "Mk1", 2: "Mk2", 21: "C600"}
_RUN_PROBE = "import runpy, sys; runpy.run_path(sys.argv[1], run_name='__main__')"


def devices() -> list[Device]:
    """Hardware, the SDK's two other targets, and the emulator."""
    found = _survey()
    rows = []
    if found["state"] == "ok":
        free = "" if found["free"] is None else f", {found['free']} free"
        chips = f"{found['count']} x {_CHIPS.get(found['version'], 'IPU')}{free}; " if found["count"] else ""
        description = f"{chips}PopTorch {found['sdk']}"
        trouble = _hardware_trouble(found, 1, None)
        if trouble is None:
            rows.append(Device("ipu", description=description))
        else:
            busy = trouble.code == "device-busy"
            rows.append(Device("ipu", "busy" if busy else "unavailable", trouble.message, trouble.help, description))
        rows.append(Device("model", "simulated", description="Poplar's IPU Model"))
        rows.append(Device("offline", "compile-only", description="compiles for an IPU that need not be here"))
    else:
        trouble = _sdk_trouble(found)
        rows.append(Device("ipu", "unavailable", trouble.message, trouble.help))
        rows += [Device(name, "unavailable", trouble.message) for name in ("model", "offline")]
    return [*rows, Device("emulator", "simulated", description="hal's own: the IPU's rules on the CPU, with no SDK")]


def assert_available(device: str, needed: Callable[[], int], version: int | None) -> None:
    """Raise unless the SDK works and, for hardware, `needed()` IPUs are free."""
    found = _survey()
    if found["state"] != "ok":
        raise _sdk_trouble(found)
    trouble = _hardware_trouble(found, needed(), version) if device == "ipu" else None
    if trouble is not None:
        raise trouble


def usable_ipus() -> int:
    """The number of IPUs that are free or held by hal, as far as the SDK tells."""
    found = _survey()
    return int(found["count"] if found["free"] is None else found["free"])


def import_poptorch() -> Any:
    """PopTorch, without the exception hook that it installs."""
    hook = sys.excepthook
    try:
        return importlib.import_module("poptorch")
    except Exception as error:
        raise _sdk_trouble(probe.import_failure(error)) from error
    finally:
        sys.excepthook = hook


def _survey() -> dict[str, Any]:
    if sys.modules.get("poptorch") is not None:
        found = probe.survey()
        if found.get("free") is not None:  # hal's programs give way. The process's other ones do not.
            found["free"] = min(found["free"] + held_ipus(), found["count"])
        return found
    if "poptorch" in sys.modules or importlib.util.find_spec("poptorch") is None:
        return {"state": "missing"}
    try:
        with Workspace(_PROBE_SECONDS) as workspace:
            path = os.pathsep.join(map(os.path.abspath, sys.path))
            printed = workspace.run(
                "the probe", [sys.executable, "-c", _RUN_PROBE, probe.__file__], {"PYTHONPATH": path}
            )
    except HalError as error:
        return {"state": "broken", "detail": error.message}
    return dict(json.loads(next(line for line in reversed(printed.splitlines()) if line.startswith('{"state"'))))


def _sdk_trouble(found: dict[str, Any]) -> UnavailableError:
    if found["state"] == "missing":
        return UnavailableError(
            "PopTorch is not installed",
            code="sdk-missing",
            help=f"install the poptorch wheel of Graphcore's Poplar SDK, on Python 3.8 with torch 2.0.1{_REHEARSE}",
        )
    if found["state"] == "wrong-torch":
        return UnavailableError(
            f"PopTorch needs another torch: {found['detail']}",
            code="sdk-version",
            help="install the torch that it names (2.0.1 for SDK 3.3 and 3.4)",
        )
    if found["state"] == "not-enabled":
        return UnavailableError(
            f"the Poplar SDK is not enabled, so PopTorch cannot load its libraries: {found['detail']}",
            code="sdk-not-enabled",
            help="run `source <sdk>/enable`, and start Python again from that shell",
        )
    return UnavailableError(
        f"PopTorch is installed, but does not work: {found['detail']}",
        code="sdk-broken",
        help="reinstall the SDK's poptorch wheel, with its dependencies",
    )


def _hardware_trouble(found: dict[str, Any], needed: int, version: int | None) -> UnavailableError | None:
    count, free = found["count"], found["free"]
    if count == 0:
        hiding = [
            name for name in ("POPTORCH_IPU_MODEL", "POPTORCH_SMALL_IPU_MODEL") if os.environ.get(name, "0") != "0"
        ]
        remedy = (
            f"unset {hiding[0]}, which hides hardware" if hiding else "check the driver or partition with gc-info -l"
        )
        return UnavailableError("no IPU was found", code="no-device", help=f"{remedy}; or use the device 'model'")
    if count < needed:
        return UnavailableError(
            f"the config needs {needed} IPUs, but this machine has {count}",
            code="too-few-devices",
            help="lower the replication factor, or the number of IPUs in layers_per_ipu",
        )
    if version is not None and version != found["version"]:
        message = f"ipu_version is {version}, but these IPUs are of version {found['version']}"
        return UnavailableError(message, code="no-device", help="correct or remove ipu_version")
    if free is not None and free < needed and os.environ.get("POPTORCH_WAIT_FOR_IPU", "0") == "0":
        return UnavailableError(
            f"all {count} IPUs are busy"
            if free == 0
            else f"{count - free} of {count} IPUs are busy, and {needed} are needed",
            code="device-busy",
            help="see who holds them with gc-monitor, or set POPTORCH_WAIT_FOR_IPU=1 to wait",
        )
    return None
