"""The options `poptorch` and `popart`: settings that go to the SDK as they are."""

from __future__ import annotations

import enum
import re
from typing import Any, Mapping

# hal must know these, to cut batches, to plan and to verify. Most have three names: a method of `poptorch.Options`,
# the key under which PopTorch hands the value to its compiler, and PopART's own. `popart` reaches both of the latter.
_NAMES_BY_OPTION = {
    "device_iterations": "deviceIterations device_iterations",
    "replication_factor": """
        replicationFactor inputReplicaGrouping replication_factor input_group_size input_cgt enableReplicatedGraphs
    """,
    "replication_factor and poprun": """
        Distributed.configureProcessId Distributed.setEnvVarNames Distributed.disable num_distributed_processes
        distributed_process_id globalReplicationFactor globalReplicaOffset enableDistributedReplicatedGraphs
    """,
    "gradient_accumulation_steps": """
        Training.gradientAccumulation gradient_accumulation accumulationFactor enableGradientAccumulation
        Training.accumulationAndReplicationReductionType accumulation_and_replication_reduction_type
        accumulationAndReplicationReductionType
    """,
    "output_mode": "outputMode output_mode output_return_period",
    "execution": """
        setExecutionStrategy execution_mode enablePipelining virtualGraphMode serial_phases_execution
        separate_backward_phase executionPhaseSettings.phases executionPhaseSettings.stages
    """,
    "ipus_per_replica": "autoRoundNumIPUs auto_round_num_ipus",
    "device": "useIpuModel use_model useOfflineIpuTarget connectionType connection_type useIpuId ipu_id compileEngine",
    "ipu_version": "ipu_version",
    "executable_cache_dir": "enableExecutableCaching cachePath enableEngineCaching",
    "popart": "_Popart.set",
    "the model and its inputs": "updatableNamedBuffers constantWeights enableSyntheticData syntheticDataMode",
}
_HALS_OWN = {name: option for option, names in _NAMES_BY_OPTION.items() for name in names.split()}
_TAKE_TEXT_AS_CODE = ("loadFromFile", "from_json")
_SET_ANY_KEY = ("set", "createOrSet", "update", "deleteIfExists")
"""Every group of `poptorch.Options` has these methods."""


def check_names(settings: Mapping[str, Any], are_methods: bool) -> None:
    """Raise `ValueError` for a setting that a config may not set."""
    for name in settings:
        if name in _HALS_OWN:
            raise ValueError(f"hal sets {name} itself, from {_HALS_OWN[name]}")
        if name in _TAKE_TEXT_AS_CODE:
            raise ValueError(f"{name} runs code, so give its settings here instead")
        if are_methods and not re.fullmatch(r"([A-Z][A-Za-z]*\.|_Popart\.)?[a-z][A-Za-z0-9]*", name):
            raise ValueError(f"{name!r:.100} is not the name of a method of poptorch.Options")
        if are_methods and name.rpartition(".")[2] in _SET_ANY_KEY:
            raise ValueError(f"{name} could change what hal sets itself, so name the setting's own method instead")


def as_json(name: str, value: Any) -> Any:
    """For an artifact. A member of one of PopTorch's enums is text, such as "SyncPattern.Full"."""
    if isinstance(value, enum.Enum):
        return f"{type(value).__name__}.{value.name}"
    if type(value).__module__ == "torch" and type(value).__name__ == "dtype":
        return str(value)
    if isinstance(value, (list, tuple)):
        return [as_json(name, item) for item in value]
    if isinstance(value, Mapping):
        return {key: as_json(name, item) for key, item in value.items()}
    if value is None or isinstance(value, (bool, int, float, str)):
        return value
    raise ValueError(f"{name} is given a {type(value).__name__}")
