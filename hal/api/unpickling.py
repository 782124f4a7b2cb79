"""Rebuilding a compiled model from its pickle. `hal.pickles.rebuild` calls these functions with keywords."""

from __future__ import annotations

import pickle
from typing import Any

import safetensors.torch
import torch
from torch import nn

from hal.api.compiling import compile, wrap_loaded
from hal.api.configuring import ConfigLike
from hal.api.loading import program_from
from hal.api.module import CompiledModel, wrap
from hal.config.schema import Config
from hal.jobs.train.router import Trainable
from hal.store.artifact import Trust
from hal.store.manifest import Bundle, Manifest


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
    compiled = wrap_loaded(program_from(bundle, "a pickle", overrides, Trust(True, screened, plain)))
    return compiled.eval() if evaluates else compiled


def from_model(model: nn.Module | bytes, config: ConfigLike) -> CompiledModel:
    """Compile the model again. It comes as bytes if cloudpickle has pickled it."""
    return compile(pickle.loads(model) if isinstance(model, bytes) else model, config)


def from_trainable(model: nn.Module, config: dict[str, Any], flipped: list[nn.Module] | None) -> CompiledModel:
    """Compile the model for training again, in the mode that it was in."""
    trainable = Trainable(model, Config(**config))
    trainable.flipped = flipped
    return wrap(trainable)
