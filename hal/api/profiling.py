"""A compiled model's profile."""

from __future__ import annotations

from collections import defaultdict
from typing import Any

from torch import nn

from hal.api.compiling import compile, source_model
from hal.bench.profiling import Profile, profile
from hal.config.schema import Config
from hal.dispatch.dispatcher import Dispatcher
from hal.dispatch.variants import Variants
from hal.errors import ExecutionError
from hal.frontend.examples import example_arguments
from hal.frontend.isolation import isolated
from hal.frontend.shadow import in_eval
from hal.frontend.source import unreadable
from hal.stages import stage


def profile_model(model: nn.Module, config: Config, inputs: Any, rounds: int) -> Profile:
    """Compile it, and time it by module."""
    model = source_model(model, config)
    args, kwargs = example_arguments(inputs, model, 1)
    with compile(model, config, inputs=tuple(args) or kwargs) as compiled:
        traced = compiled._own.change(_traced) if isinstance(compiled._own, Dispatcher) else None
        eager = model.eval() if unreadable(model) else in_eval(model)
        return profile(eager, compiled, (args, kwargs), compiled.report, traced, rounds)


def _traced(variants: Variants) -> dict[str, float] | None:
    variant = variants.latest()
    with isolated(), stage("profile"), variants.selection.plugin.translating("profile", ExecutionError):
        request = variant.request(variants.table.source)
        by_node = variant.executable.profile(request)
    if by_node is None:
        return None
    from hal.graph import describe

    modules = {node.name: describe(node).module for node in request.graph().module.graph.nodes}
    seconds: dict[str, float] = defaultdict(float)
    for name, own in by_node.items():
        seconds[modules.get(name, "")] += own
    return seconds
