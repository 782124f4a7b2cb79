"""`hal bench`: eager PyTorch beside each backend."""

from __future__ import annotations

import contextlib
import functools
import re
import statistics
import time
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any, Iterator, Mapping, Sequence

import torch
from torch import nn

import hal
from hal.bench.timing import interleaved
from hal.config.schema import Config
from hal.errors import HalError, eager_errors
from hal.frontend.examples import example_arguments
from hal.frontend.shadow import in_eval
from hal.frontend.source import unreadable
from hal.frontend.tree import Flattener
from hal.heap import release_memory
from hal.registry.discovery import devices
from hal.stages import stage, task

EAGER = "eager"


@dataclass
class Measurement:
    """The figures of eager or of one backend; or the `error` that prevented them."""

    backend: str
    device: str | None = None
    route: str | None = None
    median_ms: float | None = None
    p95_ms: float | None = None
    throughput: float | None = None
    """Samples a second, where a call's samples are the rows of its first input of two dimensions or more."""
    speedup: float | None = None
    slower_than_eager: bool = False
    compile_seconds: float | None = None
    peak_memory_mb: float | None = None
    """How far the process's resident memory rose while compiling and making one call."""
    max_abs_error: float | None = None
    calls: int = 0
    error: HalError | None = None
    in_parts: bool = False
    arithmetic_share: float | None = None
    """The share that the backend compiled. The rest ran in PyTorch."""

    def to_dict(self) -> dict[str, Any]:
        """The figures as JSON data."""
        return {**asdict(self), "error": self.error and self.error.to_dict()}


def usable_backends() -> list[str]:
    """The backends that have a real device which is ready."""
    return list(dict.fromkeys(device.backend for device in devices() if device.status == "ready"))


def benchmark(model: nn.Module, configs: Sequence[Config], inputs: Any, rounds: int) -> list[Measurement]:
    """Eager's row, then one for each config. Compilation is cold, and a backend that fails costs only its own row."""
    args, kwargs = example_arguments(inputs, model, 1)
    eager = model.eval() if unreadable(model) else in_eval(model)
    rows, engines = [Measurement(EAGER, max_abs_error=0.0)], {0: functools.partial(eager, *args, **kwargs)}
    with torch.no_grad(), contextlib.ExitStack() as compiled:
        with _peak_memory(rows[0]), eager_errors():
            engines[0]()
        for number, config in enumerate(configs):
            rows.append(Measurement(config.backend))
            try:
                with task("backend", number, len(configs)):
                    fast = compiled.enter_context(_compile(model, config, args, kwargs, rows[-1]))
                engines[len(rows) - 1] = functools.partial(fast, *args, **kwargs)
            except HalError as error:
                rows[-1].error = error
        with stage("timing"):
            samples = interleaved(engines, rounds)
    flattener = Flattener()
    flattener.visit((tuple(args), dict(kwargs)))
    batch_size = next((len(tensor) for tensor in flattener.tensors if tensor.dim() > 1), 1)
    for index, seconds in samples.items():
        row, median = rows[index], statistics.median(seconds)
        row.calls, row.median_ms = len(seconds), median * 1e3
        row.p95_ms = sorted(seconds)[int(0.95 * len(seconds))] * 1e3
        row.throughput = batch_size / median
        row.speedup = statistics.median(samples[0]) / median
        row.slower_than_eager = row.speedup < 1
    return rows


def _compile(model: nn.Module, config: Config, args: Sequence[Any], kwargs: Mapping[str, Any], row: Measurement) -> Any:
    """Compile and make one call, and note in `row` what that took."""
    with _peak_memory(row), contextlib.ExitStack() as close_on_error:
        started = time.perf_counter()
        fast = close_on_error.enter_context(hal.compile(model, config, inputs=tuple(args) or kwargs, cache=False))
        row.compile_seconds = time.perf_counter() - started
        fast(*args, **kwargs)
        close_on_error.pop_all()
    report = fast.report
    chosen_by_auto = report.backend if report.backend != row.backend else None
    row.route = "/".join(filter(None, [chosen_by_auto, report.route])) or None
    row.device, row.max_abs_error = report.device, report.max_abs_error
    row.in_parts, row.arithmetic_share = bool(report.fallback_reasons), report.arithmetic_share
    return fast


@contextlib.contextmanager
def _peak_memory(row: Measurement) -> Iterator[None]:
    """Note in `row` how far resident memory rises inside the block, if Linux's counters are there."""
    release_memory(full=True)  # Memory that the allocator has kept would be reused unseen.
    before = None
    with contextlib.suppress(OSError, IndexError):
        Path("/proc/self/clear_refs").write_text("5")  # Resets the peak.
        before = _megabytes("VmRSS")
    yield
    if before is not None:
        row.peak_memory_mb = max(_megabytes("VmHWM") - before, 0)


def _megabytes(counter: str) -> float:
    return int(re.findall(rf"{counter}:\s*(\d+)", Path("/proc/self/status").read_text())[0]) / 1024
