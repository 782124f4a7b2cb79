"""Results as tables and lines of text."""

from __future__ import annotations

import math
import re
from typing import TYPE_CHECKING, Any, Mapping, Sequence

from rich import box
from rich.table import Table as RichTable
from rich.text import Text

if TYPE_CHECKING:
    from torch import Tensor

    from hal.bench.profiling import Profile
    from hal.cli.benchmark import Measurement
    from hal.conformance import SuiteReport
    from hal.contract.records import Device, Table, Target

_STATUS_STYLES = {"ready": "green", "simulated": "cyan", "compile-only": "cyan", "run-only": "cyan", "busy": "yellow"}
_BAR_WIDTH = 16
_PREVIEW_VALUES = 8


def text(content: str, style: str = "") -> Text:
    """Untrusted text: markup in it is not parsed, and control characters are escaped."""
    return Text(re.sub(r"[\x00-\x08\x0b-\x1f\x7f-\x9f]", lambda match: f"\\x{ord(match[0]):02x}", content), style)


def devices(rows: Sequence[Device]) -> RichTable:
    table = _table(["backend", "device", "status", "details"])
    for device in rows:
        memory = f"{device.memory / 2**30:,.1f} GiB" if device.memory else ""
        description = ", ".join(filter(None, [device.description, memory]))
        details = [description, device.reason, device.help and f"help: {device.help}"]
        status = text(device.status, _STATUS_STYLES.get(device.status, "red"))
        table.add_row(text(device.backend), text(device.name), status, text("\n".join(map(str, filter(None, details)))))
    return table


def targets(rows: Sequence[Target]) -> RichTable:
    table = _table(["backend", "target", "device", "details"])
    for target in rows:
        table.add_row(*map(text, (target.backend, target.name, target.device, target.description)))
    return table


def facts(found: Table) -> RichTable:
    """A plugin's table."""

    def cell(column: str, value: str | int | float) -> Text:
        if column == "bytes" and isinstance(value, int):
            return Text(f"{value / 2**20:,.1f} MiB")
        if isinstance(value, float):
            return Text(f"{_bar(value)} {value:.0%}", "red" if value > 1 else "green")
        return text(f"{value:,}" if isinstance(value, int) else value)

    table = _table(["memory" if column == "bytes" else column for column in found.columns])
    table.title, table.caption = text(found.title, "bold"), text(found.caption)
    for row in found.rows:
        table.add_row(*map(cell, [*found.columns, *[""] * len(row)], row))
    return table


def conformance(report: SuiteReport) -> list[Any]:
    """Every case that did not simply pass, then the counts."""
    table = _table(["case", "outcome", "details"])
    for result in report.results:
        if result.problem or result.outcome not in ("pass", "excluded"):
            known = result.known and f"known: {result.known}"
            details = [result.problem and f"FAILED: {result.problem}", known or result.detail, result.stderr[:1000]]
            outcome = text(result.outcome, "red" if result.problem else "yellow")
            table.add_row(text(result.name), outcome, text("\n".join(filter(None, details))))
    counts = ", ".join(f"{count} {outcome}" for outcome, count in report.counts.items())
    return [
        *[table] * bool(table.rows),
        *(text(f"FAILED: the known failure {pattern!r} names no case") for pattern in report.stale),
        f"{report.backend} on {report.device} {'conforms' if report.ok else 'fails'}: {counts}",
    ]


def preview(tensor: Tensor) -> dict[str, Any]:
    """A tensor's type and first values, as JSON data."""
    first = tensor.flatten()[:_PREVIEW_VALUES].tolist()
    values = [str(value) if isinstance(value, complex) or not math.isfinite(value) else value for value in first]
    return {"dtype": str(tensor.dtype).replace("torch.", ""), "shape": list(tensor.shape), "first_values": values}


def tensors(previews: Mapping[str, Mapping[str, Any]]) -> RichTable:
    table = _table(["result", "type", "first values"])
    for name, seen in previews.items():
        values = " ".join(f"{value:.6g}" if isinstance(value, float) else str(value) for value in seen["first_values"])
        table.add_row(text(name), text(f"{seen['dtype']}[{','.join(map(str, seen['shape']))}]"), text(values))
    return table


def generation_speed(answer: Mapping[str, Any]) -> str:
    count = answer["new_tokens"]
    speed = f"{count} tokens, {answer['tokens_per_second']:.1f} tokens/s" if count > 1 else "1 token"
    compiling = ", compilation included" * bool(answer["compilations"])
    return f"{speed}; time to first token {answer['first_token_seconds']:.2f} s{compiling}"


def bench(rows: Sequence[Measurement], width: int) -> list[Any]:
    """A row for each engine, then a line for each that failed, fell back or is slower. It fits 80 columns."""
    table = _table(["engine", "speed-up", "median\nms", "p95\nms", "samples\n/s", "compile\ns", "peak\nMB", "error"])
    table.padding, bar_width = ((0, 1), _BAR_WIDTH) if width >= 120 else ((0, 0), 6)
    for column in table.columns[1:]:
        column.no_wrap = True
    best, lines = max(row.speedup or 0 for row in rows), []
    for row in rows:
        name = row.backend + (f"/{row.route}" if row.route else "") + (f" on {row.device}" if row.device else "")
        if row.speedup is None:
            lines.append(text(f"{name} failed: {row.error}", "red"))
            continue
        figures = [row.median_ms, row.p95_ms, row.throughput, row.compile_seconds, row.peak_memory_mb]
        colour = "red" if row.slower_than_eager else "green"
        table.add_row(
            text(name),
            Text(f"{_bar(row.speedup / best, bar_width)} {row.speedup:.2f}x", colour),
            *("-" if value is None else f"{value:,.0f}" if value >= 100 else f"{value:.3g}" for value in figures),
            "-" if row.max_abs_error is None else f"{row.max_abs_error:.2g}",
        )
        if row.arithmetic_share is not None and (row.in_parts or row.arithmetic_share < 1):
            how, share = "in parts" if row.in_parts else "with fallback", int(row.arithmetic_share * 100)
            lines.append(text(f"{name} ran {how}: {share}% of the arithmetic was compiled", "yellow"))
        if row.slower_than_eager:
            lines.append(text(f"{name} is slower than eager: it takes {1 / row.speedup:.2f}x the time", "yellow"))
    return [table, *lines]


def profile(found: Profile, top: int) -> list[Any]:
    """The modules that take longest, compiled or in eager, as a tree. All bars have one scale."""
    by_time = sorted(found.modules, key=lambda each: -max(each.share, each.eager_ms / found.eager_ms))
    shown, longest = {each.name for each in by_time[:top]}, max(found.ms, found.eager_ms)
    table = _table(["module", f"{found.backend}, ms", "share", "eager, ms"])
    for column in table.columns[1:]:
        column.no_wrap = True
    for module in (each for each in found.modules if each.name in shown):
        label = " " * (module.name.count(".") + 1) + module.name.rpartition(".")[2] if module.name else module.type
        compiled, eager = (f"{_bar(ms / longest, 12)} {ms:7.3g}" for ms in (module.ms, module.eager_ms))
        colour = "red" if module.ms > module.eager_ms else "green"
        table.add_row(text(label), Text(compiled, colour), f"{module.share:4.0%}", eager)
    hidden = len(found.modules) - len(shown)
    return [table, *[f"{hidden} smaller modules are not shown; see --top"] * bool(hidden), text(found.attribution)]


def _bar(share: float, width: int = _BAR_WIDTH) -> str:
    filled = round(min(share, 1.0) * width)
    return "#" * filled + "." * (width - filled)


def _table(columns: Sequence[str]) -> RichTable:
    table = RichTable(
        box=box.SIMPLE_HEAD, show_edge=False, pad_edge=False, title_justify="left", caption_justify="left"
    )
    for column in columns:
        table.add_column(text(column), overflow="fold")
    return table
