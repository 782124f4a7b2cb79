"""Keys that were given but have no effect on this run, so that none is dropped silently."""

from __future__ import annotations

from collections import defaultdict

from hal import HalWarning
from hal_ipu.config.options import UNUSED_KEYS, IpuOptions
from hal_ipu.config.settings import Settings

_FOR_TRAINING = (
    "gradient_accumulation_steps",
    "optimizer_state_offchip",
    "replicated_tensor_sharding",
    "recompute_checkpoint_every_layer",
    "auto_loss_scaling",
    "output_mode",
)
_FOR_POPLAR = (
    "matmul_proportion",
    "inference_matmul_proportion",
    "enable_half_partials",
    "auto_loss_scaling",
    "explicit_ir_inference",
    "recompute_checkpoint_every_layer",
    "executable_cache_dir",
    "profile_dir",
)


def unapplied(settings: Settings, device: str, half: bool, cache: bool, timeout: bool) -> list[HalWarning]:
    """One warning that lists them by reason, or none."""
    options = settings.options
    by_reason = defaultdict(list)
    for key in IpuOptions.model_fields:
        reason = _reason(key, settings, device, half, cache) if key in options.model_fields_set else None
        if reason:
            by_reason[reason].append(key)
    for key in options.unused_keys:
        by_reason[UNUSED_KEYS.get(key, "no IPU setting has that name")].append(key)
    if timeout and device != "emulator":
        by_reason["to Poplar's own compiler, which cannot be interrupted"].append("timeout")
    listed = "; ".join(f"{', '.join(keys)} ({reason})" for reason, keys in by_reason.items())
    return [HalWarning(f"not applied: {listed}", code="not-applied")] if listed else []


def _reason(key: str, settings: Settings, device: str, half: bool, cache: bool) -> str | None:
    value = getattr(settings.options, key)
    if settings.training and "inference" in key:
        return "for inference"
    replaced = settings.keys.get(key, key) != key or (key == "ipus_per_replica" and value != settings.ipus)
    if not settings.training and (key in _FOR_TRAINING or (replaced and value is not None)):
        return "for training"
    if device == "emulator" and key in _FOR_POPLAR:
        return "the emulator has no such setting"
    if key == "replicated_tensor_sharding" and value and settings.replicas == 1:
        return "there is one replica"
    if key == "enable_half_partials" and value and not half:
        return "the model is not in float16"
    if key == "executable_cache_dir" and (not cache or device == "model"):
        return "the IPU Model has no cache" if cache else "the config has cache=False"
    return None
