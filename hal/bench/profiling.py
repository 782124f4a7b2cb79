"""`hal profile`: where a call's time goes, by module, compiled and in eager."""

from __future__ import annotations

import functools
import statistics
import time
from collections import defaultdict
from contextlib import ExitStack
from dataclasses import dataclass
from typing import Any, Callable, Mapping, Sequence

import torch
from torch import nn

from hal.bench.timing import interleaved, wait_for_devices
from hal.report import Report
from hal.stages import stage

_EAGER_CALLS = 5
_IN_EAGER = "Eager's are from hooks on its modules. Both are scaled to the median of calls that were not watched."
_TRACED = (
    "The compiled times are from the backend's trace of its program. Operators that it fused, such as a product and"
    " its activation, count for one of their modules."
)
_ESTIMATED = (
    "The compiled times by module are an estimate, as this program cannot be traced: its call is divided as eager's is."
)


@dataclass
class ModuleTime:
    """A module's time, including its submodules. The model itself has an empty name."""

    name: str
    type: str
    ms: float
    eager_ms: float
    share: float
    """The module's share of the compiled call's time."""


@dataclass
class Profile:
    """The times of one call. `modules` lists each module that took any time, in the model's own order."""

    backend: str
    device: str
    route: str | None
    ms: float
    eager_ms: float
    traced: bool
    attribution: str
    modules: list[ModuleTime]


def profile(
    eager: nn.Module,
    compiled: Callable[..., Any],
    arguments: tuple[Sequence[Any], Mapping[str, Any]],
    report: Report,
    traced: Mapping[str, float] | None,
    rounds: int,
) -> Profile:
    """Time both engines. `traced` has the seconds of each module's own operators, if the backend can measure them."""
    calls = [functools.partial(engine, *arguments[0], **arguments[1]) for engine in (compiled, eager)]
    with torch.no_grad(), stage("timing"):
        ms, eager_ms = (statistics.median(each) * 1e3 for each in interleaved(dict(enumerate(calls)), rounds).values())
        in_eager = _shares(_own_seconds(eager, calls[1]))
    shares = _shares(traced) if traced else in_eager
    modules = [
        ModuleTime(name, type(module).__name__, shares[name] * ms, in_eager[name] * eager_ms, shares[name])
        for name, module in eager.named_modules()
        if shares[name] or in_eager[name]
    ]
    attribution = f"{_TRACED if traced else _ESTIMATED} {_IN_EAGER}"
    return Profile(report.backend, report.device, report.route, ms, eager_ms, bool(traced), attribution, modules)


def _own_seconds(model: nn.Module, call: Callable[[], object]) -> dict[str, float]:
    """Each module's self time: the seconds spent in the module, and not in the modules that it calls."""
    seconds: dict[str, float] = defaultdict(float)
    running, since = [""], time.perf_counter()

    def switch(entered: str | None, *_: Any) -> None:
        nonlocal since
        wait_for_devices()
        seconds[running[-1]] += time.perf_counter() - since
        running.pop() if entered is None else running.append(entered)
        since = time.perf_counter()

    with ExitStack() as hooks:
        for name, module in model.named_modules():
            if not isinstance(module, torch.jit.ScriptModule):
                hooks.enter_context(module.register_forward_pre_hook(functools.partial(switch, name)))
                hooks.enter_context(module.register_forward_hook(functools.partial(switch, None)))
        since = time.perf_counter()
        for _ in range(_EAGER_CALLS):
            call()
    return seconds


def _shares(own: Mapping[str, float]) -> dict[str, float]:
    """From self times to each module's share of the total, including its submodules."""
    shares: dict[str, float] = defaultdict(float)
    total = sum(own.values()) or 1.0
    for name, seconds in own.items():
        parts = name.split(".") if name else []
        for depth in range(len(parts) + 1):
            shares[".".join(parts[:depth])] += seconds / total
    return shares
