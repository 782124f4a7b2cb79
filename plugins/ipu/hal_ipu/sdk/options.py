"""The plan as `poptorch.Options`, following optimum-graphcore's choices."""

from __future__ import annotations

import importlib
import os
from typing import Any

import torch

from hal import ConfigError
from hal.plugin import cache_folder, suggest, summarize
from hal_ipu.config.settings import Settings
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
    options = batching_options(poptorch, settings)
    options.autoRoundNumIPUs(True)
    options.outputMode(getattr(poptorch.OutputMode, settings.output_mode.capitalize()))
    strategy = poptorch.PipelinedExecution if settings.pipelined else poptorch.ShardedExecution
    options.setExecutionStrategy(strategy(poptorch.AutoStage.AutoIncrement))
    shares = settings.matmul_proportion
    shares = shares if isinstance(shares, list) else [shares] * len(plan.counts)
    options.setAvailableMemoryProportion({f"IPU{ipu}": float(share) for ipu, share in enumerate(shares)})
    half = any(tensor.dtype == torch.float16 for unit in plan.units for tensor in unit.tensors)
    options.Precision.setPartialsType(torch.float16 if half and given.enable_half_partials else torch.float32)
    options.Precision.enableStochasticRounding(settings.training and device != "model")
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
    folder = _cache_folder(given.executable_cache_dir) if cache and device != "model" else None
    # PopART's own key covers no constant's value, so each set of constants has a folder of its own.
    options.enableExecutableCaching(folder and plan.rehearsal and os.path.join(folder, plan.rehearsal.digest))
    for name, value in given.poptorch.items():
        _call(poptorch, options, name, value)
    for key, value in given.popart.items():
        options._Popart.set(key, value)
    return options


def batching_options(poptorch: Any, settings: Settings) -> Any:
    """Options with all that decides which samples a process takes, and how many at once."""
    if settings.launch is not None:
        options = importlib.import_module("popdist.poptorch").Options(settings.launch.ipus_per_replica)
    else:
        options = poptorch.Options()
        options.Distributed.disable()  # Otherwise another launcher's variables would change what a batch means.
        options.replicationFactor(settings.replicas)
    options.deviceIterations(settings.iterations)
    options.Training.gradientAccumulation(settings.accumulation)
    if settings.options.seed is not None:
        with torch.random.fork_rng(devices=[]):  # It seeds torch too.
            options.randomSeed(settings.options.seed)
    return options


def _call(poptorch: Any, options: Any, name: str, value: Any) -> None:
    """A list is the arguments. Text such as "SyncPattern.Full" or "torch.float16" is that value."""

    def argument(given: Any) -> Any:
        kind, _, member = given.partition(".") if isinstance(given, str) else ("", "", "")
        dtypes = {"float16": torch.float16, "float32": torch.float32}
        members = dtypes if kind == "torch" else getattr(getattr(poptorch, kind, None), "__members__", {})
        return members.get(member, given)

    group, _, method = name.rpartition(".")
    holder = getattr(options, group) if group in dir(options) else options
    methods = [each for each in dir(holder) if callable(getattr(type(holder), each, None)) and each[0] != "_"]
    if method not in methods or (group and holder is options):
        raise ConfigError(f"poptorch.Options has no method {name}", code="unknown-key", help=suggest(method, methods))
    try:
        getattr(holder, method)(*map(argument, value if isinstance(value, (list, tuple)) else [value]))
    except (AssertionError, TypeError, ValueError) as error:
        message = f"PopTorch's {name} refuses {value!r:.100}: {summarize(error)}"
        raise ConfigError(message, code="invalid-value", help="give its arguments as a list") from error


def _for_training(poptorch: Any, options: Any, plan: Plan) -> None:
    settings, given = plan.settings, plan.settings.options
    options.Training.accumulationAndReplicationReductionType(poptorch.ReductionType.Mean)
    if given.auto_loss_scaling:
        options.Training.setAutomaticLossScaling(True)
    options.broadcastBuffers(False)  # Replicas may update their buffers, as batch norm does.
    location = poptorch.TensorLocationSettings().useOnChipStorage(not given.optimizer_state_offchip)
    sharded = given.replicated_tensor_sharding and settings.is_replicated
    options.TensorLocations.setOptimizerLocation(location.useReplicatedTensorSharding(sharded))


def _cache_folder(given: str | None) -> str | None:
    if given is not None:
        return None if given in ("", "disabled") else os.path.expanduser(given)
    return os.environ.get("POPTORCH_CACHE_DIR") or str(cache_folder("ipu"))
