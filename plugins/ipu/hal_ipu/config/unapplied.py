"""Keys that were given but have no effect on this run, so that none is dropped silently."""

from __future__ import annotations

from collections import defaultdict
from typing import NamedTuple

from hal import Config, HalWarning
from hal_ipu.config.options import UNUSED_KEYS, IpuOptions
from hal_ipu.config.settings import Settings

_FOR_TRAINING = (
    "gradient_accumulation_steps",
    "optimizer_state_offchip",
    "replicated_tensor_sharding",
    "recompute_checkpoint_every_layer",
    "auto_loss_scaling",
    "max_grad_norm",
    "output_mode",
)
_FOR_POPLAR = (
    "matmul_proportion",
    "enable_half_partials",
    "auto_loss_scaling",
    "explicit_ir_inference",
    "recompute_checkpoint_every_layer",
    "executable_cache_dir",
    "profile_dir",
    "poptorch",
    "popart",
)
_FOR_BATCHES = ("replication_factor", "device_iterations", "execution")
_FOR_PLACING = (
    "layers_per_ipu",
    "ipus_per_replica",
    "placement",
    "serialized_embedding_splits_per_ipu",
    "serialized_projection_splits_per_ipu",
)


class Circumstances(NamedTuple):
    """What decides, beside the settings, whether a key has an effect."""

    config: Config
    device: str
    is_half: bool
    is_annotated: bool
    recomputes: bool


def unapplied(settings: Settings, circumstances: Circumstances, other_mode: bool) -> list[HalWarning]:
    """One warning that lists such keys by reason, if there are any. `other_mode` includes the other mode's keys."""
    options = settings.options
    by_reason = defaultdict(list)
    for key in (key for key in IpuOptions.model_fields if key in options.model_fields_set):
        mode = _other_mode(key, settings)
        if (reason := mode or _reason(key, settings, circumstances)) and (other_mode or not mode):
            by_reason[reason].append(key)
    for key in options.unused_keys:
        by_reason[UNUSED_KEYS.get(key, "no IPU setting has that name")].append(key)
    if circumstances.config.timeout is not None and circumstances.device != "emulator":
        by_reason["to Poplar's own compiler, which cannot be interrupted"].append("timeout")
    listed = "; ".join(f"{', '.join(keys)} ({reason})" for reason, keys in by_reason.items())
    return [HalWarning(f"not applied: {listed}", code="not-applied")] if listed else []


def _other_mode(key: str, settings: Settings) -> str | None:
    """A key and its `inference_` variant both count as applied if their values agree."""
    options, value = settings.options, getattr(settings.options, key)
    if settings.training:
        is_same = key.startswith("inference_") and getattr(options, _plain(key)) == value
        return "for inference" if "inference" in key and not is_same else None
    if key in _FOR_TRAINING:
        return "for training"
    used = settings.ipus if key == "ipus_per_replica" else getattr(options, settings.keys.get(key, key))
    is_same = used == value or (key.endswith("serialization_factor") and (used or 1) == (value or 1))
    return None if is_same or value is None else "for training; inference takes their inference_ twins"


def _reason(key: str, settings: Settings, circumstances: Circumstances) -> str | None:
    value, plain = getattr(settings.options, key), _plain(key)
    config, device, is_half, is_annotated, recomputes = circumstances
    if not value:
        return None
    if is_annotated and plain in _FOR_PLACING:
        return "the model has blocks of its own"
    if settings.generates and plain in _FOR_BATCHES and value not in (1, "sharded"):
        return "generation takes one token at a time"
    if settings.launch and plain == "replication_factor" and value != settings.replicas:
        return f"poprun gives this process {settings.replicas} replicas"
    if key == "recompute_checkpoint_every_layer" and not recomputes:
        return "only a pipeline of several IPUs recomputes"
    if device == "emulator" and plain in _FOR_POPLAR:
        return "the emulator has no such setting"
    if key == "replicated_tensor_sharding" and not settings.is_replicated:
        return "there is one replica"
    if key == "enable_half_partials" and not is_half:
        return "the model is not in float16"
    if key == "executable_cache_dir" and (not config.cache or device == "model"):
        return "the IPU Model has no cache" if config.cache else "the config has cache=False"
    return None


def _plain(key: str) -> str:
    return key[len("inference_") :] if key.startswith("inference_") else key
