"""Naming the pass in which a compiler crashed."""

from __future__ import annotations

import contextlib
import re
from pathlib import Path

from hal import CompilerCrashError, HalError
from hal.plugin import Workspace

# Prints each pass's name before it runs, so the last name is that of the pass that crashed.
_TRACE_PASSES = ["--mlir-disable-threading", "--mlir-print-ir-before-all"]


def run_mlir_tool(workspace: Workspace, name: str, command: list[str]) -> str:
    """Run a tool built on MLIR. If it crashes, run it again to learn in which pass."""
    try:
        return workspace.run(name, command)
    except CompilerCrashError as crash:
        try:
            workspace.run(name, [*command, *_TRACE_PASSES, f"--mlir-print-ir-tree-dir={workspace.path / 'passes'}"])
        except HalError:
            with contextlib.suppress(ValueError):
                last = max((workspace.path / "passes").rglob("*.mlir"), key=_order_written)
                name_pass(crash, re.sub(r"^[0-9_]+", "", last.stem))
        raise


def name_pass(crash: CompilerCrashError, compiler_pass: str) -> None:
    """Record the pass in which a compiler crashed."""
    crash.compiler_pass = compiler_pass
    crash.message += f" in the pass {compiler_pass}"


def _order_written(dump: Path) -> tuple[int, list[int]]:
    return dump.stat().st_mtime_ns, [int(number) for number in re.findall(r"([0-9]+)_", dump.name)]
