"""The plan as `poptorch.Options`, following optimum-graphcore's choices."""

from __future__ import annotations

import os
from typing import Any

import torch

from hal.plugin import cache_folder
from hal_ipu.planning.plan import Plan

_POPART = {
    "disableGradAccumulationTensorStreams": True,
    "scheduleNonWeightUpdateGradientConsumersEarly": True,
    "outlineThreshold": 10.0,
    "accumulateOuterFragmentSettings.excludedVirtualGraphs": ["0"],
    "accumulateOuterFragmentSettings.schedule": 3,  # OverlapMemoryOptimized
    "subgraphCopyingStrategy": 1,  # JustInTime
    "engineOptions": {"opt.useAutoloader": "true", "target.syncReplicasIndependently": "true"},
}
_PATTERNS = {"TiedGather": True, "TiedGatherAccumulate": True, "UpdateInplacePrioritiesForIpu": True}


def poptorch_options(poptorch: Any, plan: Plan, device: str, cache: bool, scratch: str) -> Any:
    """Options for one executor. `scratch` is a folder that lives as long as it does."""
    settings, given = plan.settings, plan.settings.options
    options = poptorch.Options()
    options.Distributed.disable()  # Otherwise an MPI launcher's variables would change what a batch means.
    options.autoRoundNumIPUs(True)
    options.replicationFactor(settings.replicas)
    options.deviceIterations(settings.iterations)
    options.outputMode(getattr(poptorch.OutputMode, settings.output_mode.capitalize()))
    strategy = poptorch.PipelinedExecution if settings.pipelined else poptorch.ShardedExecution
    options.setExecutionStrategy(strategy(poptorch.AutoStage.AutoIncrement))
    shares = settings.matmul_proportion
    shares = shares if isinstance(shares, list) else [shares] * len(plan.counts)
    options.setAvailableMemoryProportion({f"IPU{ipu}": float(share) for ipu, share in enumerate(shares)})
    half = any(tensor.dtype == torch.float16 for unit in plan.units for tensor in unit.tensors)
    options.Precision.setPartialsType(torch.float16 if half and given.enable_half_partials else torch.float32)
    options.Precision.enableStochasticRounding(settings.training and device != "model")
    if given.seed is not None:
        options.randomSeed(given.seed)
    if settings.training:
        _for_training(poptorch, options, plan)
    elif given.explicit_ir_inference:
        options._Popart.set("enableExplicitIR", True)
    # Weights past 2 GB do not fit in the model's own description.
    for key, value in {**_POPART, "saveInitializersToFile": os.path.join(scratch, "weights")}.items():
        options._Popart.set(key, dict(value) if isinstance(value, dict) else value)
    options._Popart.setPatterns(dict(_PATTERNS))
    if given.profile_dir:
        options.enableProfiling(given.profile_dir)
    if device == "offline":
        options.useOfflineIpuTarget(given.ipu_version or 2)
    options.useIpuModel(device == "model")
    options.enableExecutableCaching(_cache_folder(given.executable_cache_dir) if cache and device != "model" else None)
    return options


def _for_training(poptorch: Any, options: Any, plan: Plan) -> None:
    settings, given = plan.settings, plan.settings.options
    options.Training.gradientAccumulation(settings.accumulation)
    options.Training.accumulationAndReplicationReductionType(poptorch.ReductionType.Mean)
    if given.auto_loss_scaling:
        options.Training.setAutomaticLossScaling(True)
    options.broadcastBuffers(False)  # Replicas may update their buffers, as batch norm does.
    location = poptorch.TensorLocationSettings().useOnChipStorage(not given.optimizer_state_offchip)
    sharded = given.replicated_tensor_sharding and settings.replicas > 1
    options.TensorLocations.setOptimizerLocation(location.useReplicatedTensorSharding(sharded))


def _cache_folder(given: str | None) -> str | None:
    if given is not None:
        return None if given in ("", "disabled") else os.path.expanduser(given)
    return os.environ.get("POPTORCH_CACHE_DIR") or str(cache_folder("ipu"))
