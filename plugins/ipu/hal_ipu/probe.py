"""What the Poplar SDK says of this machine. Run as a script, because importing PopTorch changes a process."""

from __future__ import annotations

import contextlib
import json
from importlib import import_module
from typing import Any


def import_failure(error: BaseException) -> dict[str, Any]:
    """Why `import poptorch` failed, as a state and its detail."""
    if isinstance(error, ModuleNotFoundError) and error.name == "poptorch":
        state = "missing"
    elif "only works with torch==" in str(error):
        state = "wrong-torch"
    elif str(error).startswith("Unable to import PopTorch"):
        state = "not-enabled"
    else:
        state = "broken"
    return {"state": state, "detail": " ".join(f"{type(error).__name__}: {error.__cause__ or error}".split())[:400]}


def survey() -> dict[str, Any]:
    """The SDK's state; and if it imports, how many IPUs there are, how many no process holds, and their version."""
    try:
        poptorch = import_module("poptorch")
        sizes = [size for size in (1, 2, 4, 8, 16, 32, 64) if poptorch.ipuHardwareIsAvailable(size)]
        version = poptorch.ipuHardwareVersion() if sizes else None
    except Exception as error:
        return import_failure(error)
    count, free = max(sizes, default=0), None
    # PopTorch knows what is present, but only this optional module knows what is in use.
    with contextlib.suppress(Exception):
        devices = [dict(device) for device in import_module("gcipuinfo").gcipuinfo().getDevices()]
        users = [str(device.get("user process id", "")).strip() for device in devices]
        if count and devices:
            count, free = len(devices), sum(user in ("", "0") for user in users)
    return {"state": "ok", "sdk": str(poptorch.__version__), "count": count, "free": free, "version": version}


if __name__ == "__main__":
    print("\n" + json.dumps(survey()))
