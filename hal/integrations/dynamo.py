"""`torch.compile(model, backend="hal", options={...})`: each of Dynamo's graphs becomes a compiled model."""

from __future__ import annotations

import contextlib
import functools
import warnings
import weakref
from typing import Any, Callable, Iterable, Mapping, Sequence

import torch
from torch import Tensor, fx

from hal.api.compiling import compile
from hal.api.configuring import ConfigLike, resolve_config
from hal.config.schema import Config
from hal.errors import BackendNotFoundError, ConfigError, HalError, HalWarning
from hal.frontend.locking import compile_lock
from hal.frontend.pools import Pool
from hal.jobs.auto import AUTO
from hal.jobs.partial.runner import Runner, needs_gradients
from hal.registry.loading import registry

_MANY_SIZES = 4
_OLDEST_WITH_OPTIONS = "2.1"
_pools: weakref.WeakSet[Pool] = weakref.WeakSet()


def compile_graph(
    graph: fx.GraphModule, examples: Sequence[Any], options: Mapping[str, Any] | None = None, mode: str | None = None
) -> Callable[..., Any]:
    """The entry point. Errors are raised at the call: Dynamo would wrap an error raised here, or run eagerly."""
    return _compile_graph(graph, lambda: _config(options or {}, mode))


def dynamo_backend(config: ConfigLike = None, **overrides: Any) -> Callable[..., Any]:
    """A backend for `torch.compile` with its config built in, as torch 2.0 needs. The arguments are `hal.compile`'s."""
    resolved = resolve_config(config, overrides)
    _refuse_fields(resolved.model_fields_set)

    def hal(graph: fx.GraphModule, examples: Sequence[Any]) -> Callable[..., Any]:
        return _compile_graph(graph, lambda: resolved.model_copy(update={"gradients": False}))

    return hal


def _compile_graph(graph: fx.GraphModule, configure: Callable[[], Config]) -> Callable[..., Any]:
    try:
        config = configure()
        if needs_gradients(graph):
            config = config.model_copy(update={"gradients": True})
    except HalError as error:
        refusal = error

        def refuse(*arguments: Any) -> Any:
            raise refusal

        return refuse
    # Graphs share no weights with "auto", which may give each another backend, or when weights change at each step.
    pool_for = None if config.backend == AUTO or config.gradients else functools.partial(_pool_for, repr(config))
    runner = Runner(graph, lambda module: compile(module, config), pool_for, config.gradients)
    recompilations = 0

    def run(*arguments: Any) -> Any:
        nonlocal recompilations
        before = runner.report
        results = runner(*arguments)
        recompilations = recompilations + 1 if runner.report is not before else 0
        if recompilations == _MANY_SIZES:
            message = f"each of the last {_MANY_SIZES} calls had new sizes, and was compiled anew"
            help = 'keep sizes fixed: for generate(), use hal.compile, or pass cache_implementation="static"'
            warnings.warn(HalWarning(message, code="recompiling", help=help), stacklevel=2)
        return results

    return run


vars(compile_graph)["reset"] = _pools.clear  # `torch.compiler.reset` calls it.


def _pool_for(config: str, parameters: Sequence[Tensor]) -> Pool:
    """The pool in which a graph shares its weights. Graphs that have a parameter in common belong to one model."""
    with compile_lock():
        found = next((pool for pool in _pools if pool.config == config and pool.knows_any(parameters)), Pool(config))
        _pools.add(found)
    return found


def _config(options: Mapping[str, Any], mode: str | None) -> Config:
    """The config from `torch.compile`'s `options`, which mix config fields with the backend's own options."""
    if mode not in (None, "default"):
        raise _unsupported(f"there is no mode {mode!r}", "remove mode, and give config fields in options")
    if torch.__version__ < _OLDEST_WITH_OPTIONS:
        help = "write torch.compile(model, backend=hal.dynamo_backend(backend=...))"
        raise _unsupported(f"torch {torch.__version__} drops the options, so hal cannot know the backend", help)
    _refuse_fields(options)
    own: Mapping[str, Any] = {}
    with contextlib.suppress(BackendNotFoundError):
        schema = registry().find(Config(backend=options.get("backend", Config().backend)).backend).backend.options
        own = {name: options[name] for name in schema.model_fields.keys() - Config.model_fields if name in options}
    # Each graph says by itself whether it needs gradients.
    fields = {name: value for name, value in options.items() if name not in own and name != "gradients"}
    return resolve_config(fields, {"options": own} if own else {})


def _refuse_fields(names: Iterable[str]) -> None:
    for name in {"inputs", "buckets", "dynamic", "training", "optimizer"}.intersection(names):
        raise _unsupported(f"{name} does not apply", "remove it, or use hal.compile")


def _unsupported(problem: str, help: str) -> ConfigError:
    message = f'in torch.compile(backend="hal"), {problem}'
    return ConfigError(message, code="not-supported", help=help, stage="config")
