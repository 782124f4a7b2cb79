"""`torch.compile(model, backend="hal", options={...})`: each of Dynamo's graphs becomes a compiled model."""

from __future__ import annotations

import contextlib
import threading
import warnings
from typing import Any, Callable, Mapping, Sequence

import torch
from torch import fx, nn

from hal.api.compiled import CompiledModel, compile
from hal.api.configuring import resolve_config
from hal.config.schema import Config
from hal.dynamo.views import Views
from hal.errors import BackendNotFoundError, ConfigError, HalError, HalWarning
from hal.registry.loading import registry
from hal.torch_internals import set_grad_enabled

_MANY_SIZES = 4


def compile_graph(
    graph: fx.GraphModule, examples: Sequence[Any], options: Mapping[str, Any] | None = None, mode: str | None = None
) -> Callable[..., Any]:
    """The entry point. Errors wait for the call, since Dynamo would wrap them here, or even run eagerly instead."""
    try:
        config = _config(options or {}, mode)
        values = [node.meta.get("example_value") for node in graph.graph.nodes if node.op != "placeholder"]
        if any(getattr(value, "grad_fn", None) is not None for value in values):
            raise _unsupported("this graph needs gradients", "call the model under torch.no_grad()")
    except HalError as error:
        refusal = error

        def refuse(*arguments: Any) -> Any:
            raise refusal

        return refuse
    return _Runner(graph, config)


class DynamoGraph(nn.Module):
    """A graph that holds some of its arguments as weights."""

    def __init__(self, graph: fx.GraphModule, weights: Mapping[int, nn.Parameter]) -> None:
        super().__init__()
        self.graph = graph
        self.weights = nn.ParameterList(weights.values())
        self._positions = list(weights)
        self.training = graph.training = self.weights.training = False

    def forward(self, *inputs: Any) -> Any:
        """Takes the other arguments."""
        arguments = list(inputs)
        for position, weight in zip(self._positions, self.weights):
            arguments.insert(position, weight)
        with torch.no_grad():
            return self.graph(*arguments)


class _Runner:
    """Symbolic sizes arrive as integers, so each set of sizes is a variant."""

    def __init__(self, graph: fx.GraphModule, config: Config) -> None:
        self._views = Views(graph)
        self._config = config
        self._grad_modes = [node.args[0] for node in graph.graph.nodes if node.target is set_grad_enabled]
        self._weights: dict[int, nn.Parameter] = {}
        self._streak = 0
        self._compiled: CompiledModel | None = None
        self._lock = threading.Lock()

    def __call__(self, *arguments: Any) -> Any:
        with self._lock:
            compiled, weights = self._current(arguments), self._weights
        before = compiled.report.compilations
        with torch.no_grad():
            results = compiled(*[argument for position, argument in enumerate(arguments) if position not in weights])
        self._streak = self._streak + 1 if compiled.report.compilations > before else 0
        if self._streak == _MANY_SIZES:
            message = f"each of the last {_MANY_SIZES} calls had new sizes, and was compiled anew"
            help = 'keep sizes fixed: for generate(), pass cache_implementation="static"'
            warnings.warn(HalWarning(message, code="recompiling", help=help), stacklevel=2)
        if self._grad_modes:
            torch.set_grad_enabled(bool(self._grad_modes[-1]))
        return self._views.finish(arguments, results)

    def _current(self, arguments: Sequence[Any]) -> CompiledModel:
        """Dynamo gives like modules one graph. A parameter that differs between calls becomes a plain input."""
        if self._compiled is None:
            weights = {position: value for position, value in enumerate(arguments) if type(value) is nn.Parameter}
        else:
            weights = {position: value for position, value in self._weights.items() if arguments[position] is value}
        if self._compiled is None or len(weights) != len(self._weights):
            self._compiled = compile(DynamoGraph(self._views.head, weights), self._config)
        self._weights = weights
        return self._compiled


def _config(options: Mapping[str, Any], mode: str | None) -> Config:
    """`options` holds config fields; the backend's own options may stand among them."""
    if mode not in (None, "default"):
        raise _unsupported(f"there is no mode {mode!r}", "remove mode, and give config fields in options")
    for name in {"inputs", "buckets", "training", "optimizer"}.intersection(options):
        raise _unsupported(f"{name} does not apply", "remove it, or use hal.compile")
    own: Mapping[str, Any] = {}
    with contextlib.suppress(BackendNotFoundError):
        schema = registry().find(Config(backend=options.get("backend", Config().backend)).backend).backend.options
        own = {name: options[name] for name in schema.model_fields.keys() - Config.model_fields if name in options}
    fields = {name: value for name, value in options.items() if name not in own}
    return resolve_config(fields, {"options": own} if own else {})


def _unsupported(problem: str, help: str) -> ConfigError:
    message = f'torch.compile(backend="hal") is for inference, and {problem}'
    return ConfigError(message, code="not-supported", help=help, stage="config")
