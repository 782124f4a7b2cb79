import enum
import re

import torch

OutputMode = enum.IntEnum("OutputMode", "Final EveryN All Sum Default", start=0)
AutoStage = enum.IntEnum("AutoStage", "SameAsIpu AutoIncrement", start=0)
ReductionType = enum.IntEnum("ReductionType", "Sum Mean NoReduction", start=0)


class PipelinedExecution:
    def __init__(self, stage=AutoStage.SameAsIpu):
        assert isinstance(stage, AutoStage)
        self.stage = stage


class ShardedExecution(PipelinedExecution):
    pass


def _setter(attribute, *kinds):
    def set_value(self, value):
        if self.frozen:
            raise AttributeError("Can't modify frozen Options")
        assert type(value) in kinds, f"{attribute} cannot be {value!r}"
        setattr(self, attribute, value)
        return self

    return set_value


class _Group:
    frozen = False


class TensorLocationSettings(_Group):
    useOnChipStorage = _setter("on_chip", bool)
    useReplicatedTensorSharding = _setter("sharded", bool)


class _Training(_Group):
    gradient_accumulation = 1
    gradientAccumulation = _setter("gradient_accumulation", int)
    accumulationAndReplicationReductionType = _setter("reduction", ReductionType)
    setAutomaticLossScaling = _setter("loss_scaling", bool)


class _Precision(_Group):
    enableStochasticRounding = _setter("stochastic", bool)

    def setPartialsType(self, dtype):
        if dtype not in (torch.float32, torch.float16):
            raise ValueError("partials must be float or half")
        self.partials = dtype


class _TensorLocations(_Group):
    setOptimizerLocation = _setter("optimizer", TensorLocationSettings)


class _Distributed:
    def disable(self):
        return self


class _Popart(dict):
    def set(self, key, value):
        self[key] = value

    def setPatterns(self, patterns, level=2):
        self["patterns"] = patterns


class Options(_Group):
    device_iterations = replication_factor = 1
    output_mode = OutputMode.Default
    strategy = PipelinedExecution()
    round_up = use_model = False
    offline = cache = None
    broadcast_buffers = True

    deviceIterations = _setter("device_iterations", int)
    replicationFactor = _setter("replication_factor", int)
    autoRoundNumIPUs = _setter("round_up", bool)
    outputMode = _setter("output_mode", OutputMode)
    setExecutionStrategy = _setter("strategy", PipelinedExecution, ShardedExecution)
    enableExecutableCaching = _setter("cache", str, type(None))
    enableProfiling = _setter("profile", str)
    useIpuModel = _setter("use_model", bool)
    useOfflineIpuTarget = _setter("offline", int)
    broadcastBuffers = _setter("broadcast_buffers", bool)

    def __init__(self):
        self.Training, self.Precision, self.TensorLocations = _Training(), _Precision(), _TensorLocations()
        self.Distributed, self._Popart = _Distributed(), _Popart()

    def randomSeed(self, seed):
        torch.manual_seed(seed)
        self.random_seed = seed

    def setAvailableMemoryProportion(self, proportions):
        assert all(re.fullmatch(r"IPU\d+", key) for key in proportions)
        self.proportions = proportions
