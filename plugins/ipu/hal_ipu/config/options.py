"""The backend's options: optimum-graphcore's keys under their own names, and a few more."""

from __future__ import annotations

import re
from typing import TYPE_CHECKING, Any, Dict, List, Literal, Mapping, Optional, Union

from pydantic import Field, StrictBool, confloat, conint, conlist, field_serializer, field_validator, model_validator

from hal.plugin import Options
from hal_ipu.config import raw

MAX_IPUS = 64

if TYPE_CHECKING:
    Count = int
    Index = int
    IpuCount = int
    Layers = List[int]
    Splits = List[int]
    Share = float
    Norm = float
else:
    Count = conint(strict=True, ge=1)
    Index = conint(strict=True, ge=0)
    IpuCount = conint(strict=True, ge=1, le=MAX_IPUS)
    Layers = conlist(conint(strict=True, ge=-1), min_length=1, max_length=MAX_IPUS)
    Splits = conlist(Index, min_length=1, max_length=MAX_IPUS)
    Share = confloat(strict=True, ge=0)
    Norm = confloat(strict=True, gt=0)

_RETIRED = "optimum-graphcore no longer reads it"
_MODEL_SPECIFIC = "it configures optimum-graphcore's own model classes"
# Keys that optimum-graphcore has or had, and why each has no effect here.
UNUSED_KEYS = {
    "enable_half_first_order_momentum": _RETIRED,
    "sharded_execution_for_inference": _RETIRED,
    "use_popdist": "PopDist is used whenever poprun has started the process",
    "decompose_grad_sum": _RETIRED,
    "parallelize_kwargs": _MODEL_SPECIFIC,
    "inference_parallelize_kwargs": _MODEL_SPECIFIC,
    "execute_encoder_on_cpu_for_generation": _MODEL_SPECIFIC,
    "optimum_version": "it only records who wrote the file",
    "transformers_version": "it only records who wrote the file",
}

_TABLES = ("placement", "poptorch", "popart")
_LAYERS = 'layer counts for each IPU, where -1 takes an even share; or "auto"'
_SHARES = "the share of memory for temporaries, 0 or more: one number, or one for each IPU"
_FACTOR = "how many parts to compute it in, 1 or more"
_SPLITS = "how many of its parts go on each IPU; the IPUs with parts are adjacent"


class IpuOptions(Options):
    """An `inference_` twin, where it is set, replaces its plain key unless the config is for training."""

    layers_per_ipu: Union[Layers, Literal["auto"]] = Field([-1], description=_LAYERS)
    ipus_per_replica: Optional[IpuCount] = Field(None, description=f"IPUs for one copy of the model, 1 to {MAX_IPUS}")
    replication_factor: Count = Field(1, description="copies of the model, 1 or more")
    device_iterations: Count = Field(1, description="batches, or weight updates, in one call; 1 or more")
    matmul_proportion: Union[Share, List[Share]] = Field(0.2, description=_SHARES)
    embedding_serialization_factor: Optional[Index] = Field(None, description=_FACTOR)
    projection_serialization_factor: Optional[Index] = Field(None, description=_FACTOR)
    serialized_embedding_splits_per_ipu: Optional[Splits] = Field(None, description=_SPLITS)
    serialized_projection_splits_per_ipu: Optional[Splits] = Field(None, description=_SPLITS)
    output_mode: Literal["all", "sum", "final", "default"] = Field("final", description="what training returns")

    inference_layers_per_ipu: Union[Layers, Literal["auto"], None] = Field(None, description=_LAYERS)
    inference_ipus_per_replica: Optional[IpuCount] = Field(None, description=f"IPUs for one copy, 1 to {MAX_IPUS}")
    inference_replication_factor: Optional[Count] = Field(None, description="copies of the model, 1 or more")
    inference_device_iterations: Optional[Count] = Field(None, description="batches in one call, 1 or more")
    inference_matmul_proportion: Union[Share, List[Share], None] = Field(None, description=_SHARES)
    inference_embedding_serialization_factor: Optional[Index] = Field(None, description=_FACTOR)
    inference_projection_serialization_factor: Optional[Index] = Field(None, description=_FACTOR)
    inference_serialized_embedding_splits_per_ipu: Optional[Splits] = Field(None, description=_SPLITS)
    inference_serialized_projection_splits_per_ipu: Optional[Splits] = Field(None, description=_SPLITS)
    inference_output_mode: Literal["all", "sum", "final", "default"] = Field("all", description="what a call returns")

    gradient_accumulation_steps: Count = Field(1, description="micro-batches for each weight update, 1 or more")
    optimizer_state_offchip: StrictBool = Field(False, description="true to keep optimizer state in Streaming Memory")
    replicated_tensor_sharding: StrictBool = Field(False, description="true to spread that state over the replicas")
    recompute_checkpoint_every_layer: StrictBool = Field(False, description="true to keep only each layer's output")
    auto_loss_scaling: StrictBool = Field(False, description="true to let PopTorch scale the loss")
    max_grad_norm: Optional[Norm] = Field(None, description="the norm that gradients are clipped to, above 0")
    enable_half_partials: StrictBool = Field(True, description="true to add up float16 products in float16")
    explicit_ir_inference: StrictBool = Field(False, description="true to use PopART's explicit IR for inference")
    seed: Optional[Index] = Field(None, description="the device's random seed")
    executable_cache_dir: Optional[str] = Field(None, description='where to cache programs; "" or "disabled" for off')
    profile_dir: Optional[str] = Field(None, description="where to write a Poplar profile")

    layers: Optional[List[str]] = Field(None, description="names of the modules that layers_per_ipu counts")
    placement: Dict[str, Index] = Field(default_factory=dict, description="a table from module names to IPUs")
    execution: Optional[Literal["pipelined", "sharded"]] = Field(None, description="whether the IPUs overlap")
    ipu_version: Optional[Literal[1, 2, 21]] = Field(None, description="the chip: 1 (Mk1), 2 (Mk2, Bow) or 21 (C600)")
    pod_type: Optional[str] = Field(None, description='the entry to take from pod dictionaries, such as "pod16"')
    part: Optional[Literal["encoder", "decoder"]] = Field(None, description="which half of an encoder-decoder this is")
    other_part_layers: Optional[Count] = Field(None, description="how many layers the other half has")
    poptorch: Dict[str, Any] = Field(default_factory=dict, description="methods of poptorch.Options, with arguments")
    popart: Dict[str, Any] = Field(default_factory=dict, description="PopART's session options, with values")
    unused_keys: List[str] = Field(default_factory=list, description="keys to report as having no effect")

    @model_validator(mode="before")
    @classmethod
    def _modernize(cls, values: Any) -> Any:
        if not isinstance(values, Mapping):
            return values
        names = {key: str(key).strip().lower() for key in values}
        pod = next((str(values[key] or "default").lower() for key in values if names[key] == "pod_type"), "default")
        current = {
            key: value if names[key] in _TABLES else _whole(_for_pod(value, pod))
            for key, value in values.items()
            if names[key] not in UNUSED_KEYS
        }
        unused = [name for name in names.values() if name in UNUSED_KEYS]
        if unused and isinstance(current.get("unused_keys", []), list):
            current["unused_keys"] = [*current.get("unused_keys", []), *unused]
        return current

    @field_validator("*", mode="before")
    @classmethod
    def _has_pod(cls, value: Any) -> Any:
        if isinstance(value, _LacksPod):
            raise ValueError(f"it has no entry for {value.pod!r}; set pod_type to one of: {', '.join(value)}")
        return value

    @field_validator("poptorch", "popart")
    @classmethod
    def _raw_names(cls, value: dict[str, Any], info: Any) -> Any:
        raw.check_names(value, are_methods=info.field_name == "poptorch")
        return value

    @field_serializer("poptorch", "popart", when_used="json")
    def _raw_values(self, value: dict[str, Any]) -> Any:
        return {name: raw.as_json(name, setting) for name, setting in value.items()}

    @field_validator("layers", mode="before")
    @classmethod
    def _one_name(cls, value: Any) -> Any:
        return [value] if isinstance(value, str) else value

    @field_validator("*")
    @classmethod
    def _adjacent_splits(cls, value: Any, info: Any) -> Any:
        if info.field_name.endswith("splits_per_ipu") and value is not None:
            used = [ipu for ipu, count in enumerate(value) if count]
            if not used or used[-1] - used[0] >= len(used):
                raise ValueError("it needs at least one part, and no gap between the IPUs that have parts")
        return value


class _LacksPod(Dict[str, Any]):
    """Marks a per-pod dictionary that lacks this pod. Only its field fails, so other fields' errors still show."""

    pod = ""


def _for_pod(value: Any, pod: str) -> Any:
    """Older configs give a value for each size of machine."""
    entries = _LacksPod(
        {str(name).lower(): entry for name, entry in value.items()} if isinstance(value, Mapping) else {}
    )
    if not entries or not all(re.fullmatch(r"pod\d+|default", name) for name in entries):
        return value
    entries.pod = pod
    return entries.get(pod, entries)


def _whole(value: Any) -> Any:
    """Some tools write 4 as 4.0."""
    if isinstance(value, (list, tuple)):
        return [_whole(item) for item in value]
    return int(value) if isinstance(value, float) and value.is_integer() else value
