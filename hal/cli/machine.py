"""The commands about this machine's devices and cache. They import no torch, and so start quickly."""

from argparse import Namespace
from dataclasses import asdict
from typing import Any

import hal
from hal.cli import views
from hal.cli.terminal import Terminal
from hal.store import cache


def devices(terminal: Terminal, flags: Namespace) -> None:
    rows: Any = hal.targets() if flags.targets else hal.devices()
    terminal.show(list(map(asdict, rows)), views.targets(rows) if flags.targets else views.devices(rows))


def info(terminal: Terminal, flags: Namespace) -> None:
    held = cache.usage()
    terminal.show(asdict(held), f"{held.path} holds {held}; the limit is {held.limit_bytes / 2**20:,.0f} MB")


def clear(terminal: Terminal, flags: Namespace) -> None:
    removed = cache.clear()
    terminal.show(asdict(removed), f"removed {removed}, from {removed.path}")
