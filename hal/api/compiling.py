"""Making a compiled model: from a model, from an artifact, or from a pickle."""

from __future__ import annotations

import os
import pickle
from pathlib import Path
from typing import Any

import safetensors.torch
import torch
from torch import nn

from hal.api.configuring import ConfigLike, read_config
from hal.api.loading import program_from, trust_for
from hal.api.module import CompiledModel, wrap
from hal.config.schema import Config
from hal.dispatch.dispatcher import Dispatcher
from hal.errors import HalError
from hal.frontend.source import unreadable, unwrapped
from hal.jobs.partial.router import Fallback, compile_whole, may_run_in_parts
from hal.jobs.train.router import Trainable
from hal.stages import interruptible
from hal.store import folder
from hal.store.artifact import Trust
from hal.store.manifest import Bundle, Manifest


@interruptible()
def compile(model: nn.Module, config: ConfigLike = None, **overrides: Any) -> CompiledModel:
    """Compile `model`, and verify it against eager PyTorch.

    `config` is a `Config`, a dict of its fields, or a config file; keywords override its fields.
    Raises a `HalError` that says why, if the model cannot be compiled or gives other answers.
    """
    resolved = read_config(config, **overrides)  # A mistake in the config is reported before one in the model.
    model = source_model(model, resolved)
    if resolved.training or resolved.gradients:
        return wrap(Trainable(model, resolved))
    if may_run_in_parts(model, resolved):
        return wrap(Fallback(model, resolved, wrap))
    return wrap(compile_whole(model, resolved))


@interruptible()
def load(path: str | os.PathLike[str], trust: bool = False, *, native: bool = True, **overrides: Any) -> CompiledModel:
    """Load what `CompiledModel.save` wrote. Keywords override the saved config, as `device` does.

    Native code runs only if this user made it, or with `trust`; otherwise the artifact's graphs are compiled.
    Only with `trust` is anything unpickled. With `native=False`, the artifact's native code is never used;
    and without `trust` the artifact then cannot choose the backend, and its results are plain data.
    """
    try:
        with torch.inference_mode(False):
            bundle, name = folder.read(Path(path).expanduser()), os.fspath(path)
            return _wrap_loaded(program_from(bundle, name, overrides, trust_for(bundle, name, trust, native)))
    except HalError as error:
        error.stage = error.stage or "load"
        raise


def source_model(model: nn.Module, config: Config) -> nn.Module:
    """The plain module behind any compiled wrapper. Raises if hal cannot compile such a module with this config."""
    if isinstance(model, CompiledModel):
        model.sync()
    model = model.original if isinstance(model, CompiledModel) else unwrapped(model)
    refusal = None if may_run_in_parts(model, config) else unreadable(model)
    if refusal is not None:
        raise refusal
    return model


def _wrap_loaded(dispatcher: Dispatcher) -> CompiledModel:
    """Wrap loaded programs. If the model's Python code came with them, it can still train or have graph breaks."""
    model, config = dispatcher.model, dispatcher.selection.config
    if config.training or config.gradients:
        return wrap(Trainable(model, config, dispatcher))
    return wrap(Fallback(model, config, wrap, dispatcher) if may_run_in_parts(model, config) else dispatcher)


# `hal.pickles.rebuild` calls the next three functions, with the arguments that a pickle holds.
@torch.inference_mode(False)
def from_programs(
    manifest: dict[str, Any],
    files: dict[str, bytes],
    weights: bytes,
    signed: bool,
    screened: bool,
    plain: bool,
    cache: bool,
    evaluates: bool,
) -> CompiledModel:
    """Load the compiled programs, as from an artifact. The arguments are the fields of a `Bundle` and of a `Trust`."""
    # `WeightWatch` cannot watch memory that a bytes object owns.
    tensors = {name: tensor.clone() for name, tensor in safetensors.torch.load(weights).items()}
    bundle = Bundle(Manifest.model_validate(manifest), files, tensors, signed)
    overrides = {"cache": cache, "target": bundle.manifest.config.get("target")}  # A copy keeps its original's target.
    compiled = _wrap_loaded(program_from(bundle, "a pickle", overrides, Trust(True, screened, plain)))
    return compiled.eval() if evaluates else compiled


def from_model(model: nn.Module | bytes, config: ConfigLike) -> CompiledModel:
    """Compile the model again. It comes as bytes if cloudpickle has pickled it."""
    return compile(pickle.loads(model) if isinstance(model, bytes) else model, config)


def from_trainable(model: nn.Module, config: dict[str, Any], flipped: list[nn.Module] | None) -> CompiledModel:
    """Compile the model for training again, in the mode that it was in."""
    trainable = Trainable(model, Config(**config))
    trainable.flipped = flipped
    return wrap(trainable)
