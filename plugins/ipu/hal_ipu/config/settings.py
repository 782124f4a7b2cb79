"""The options as they apply to one mode, training or inference."""

from __future__ import annotations

from dataclasses import dataclass, replace
from typing import Any, Iterator, NamedTuple

from hal import ConfigError, HalError
from hal.plugin import Request
from hal_ipu.config.options import IpuOptions
from hal_ipu.config.poprun import Launch, launch
from hal_ipu.errors import IncompatibleIPUConfigError


class Serialization(NamedTuple):
    """Into how many shards a layer is split, and how many shards each IPU holds if the config says."""

    factor: int
    splits: list[int] | None
    key: str


@dataclass(frozen=True)
class Settings:
    """The values for one mode. `keys` names the option that each value came from, for errors."""

    options: IpuOptions
    training: bool
    layers_per_ipu: list[int] | None
    """None for "auto"."""
    ipus: int | None
    """None if "auto" may choose."""
    replicas: int
    iterations: int
    accumulation: int
    matmul_proportion: float | list[float]
    embedding: Serialization
    projection: Serialization
    output_mode: str
    pipelined: bool
    keys: dict[str, str]
    generates: bool = False
    launch: Launch | None = None
    """If poprun has started the process."""

    @property
    def is_replicated(self) -> bool:
        """Whether there are several replicas, in this process or among all."""
        return self.replicas * (self.launch.processes if self.launch else 1) > 1

    @property
    def batch_factor(self) -> int:
        """Micro-batches in one call."""
        return self.iterations * self.accumulation * self.replicas


def device_of(request: Request) -> str:
    """The name of the request's device."""
    return request.device.name if request.device else "ipu"


def settings_of(request: Request) -> Settings:
    """The settings for the request's job."""
    settings = settings_for(request.options, request.config.training)
    if request.generates:  # Each token waits for the one before, so there is nothing to overlap or to share out.
        return replace(settings, generates=True, replicas=1, iterations=1, pipelined=False, output_mode="all")
    return under_poprun(settings) if device_of(request) == "ipu" else settings


def under_poprun(settings: Settings) -> Settings:
    """The settings with the replicas that poprun gives this process, if poprun started the process."""
    launched = launch()
    return settings if launched is None else replace(settings, replicas=launched.replicas, launch=launched)


def settings_for(options: IpuOptions, training: bool) -> Settings:
    """The settings for one mode: each option, or its `inference_` variant."""
    keys = {}

    def pick(name: str) -> Any:
        twin = f"inference_{name}"
        # Null splits mean none, whereas any other null twin means unset.
        twinned = twin in options.model_fields_set and (getattr(options, twin) is not None or "splits" in name)
        keys[name] = twin if twinned and not training else name
        return getattr(options, keys[name])

    def serialization(layer: str) -> Serialization:
        factor_key, splits_key = f"{layer}_serialization_factor", f"serialized_{layer}_splits_per_ipu"
        factor, splits = pick(factor_key), pick(splits_key)
        if splits is not None and keys[splits_key] == splits_key and keys[factor_key] != factor_key:
            splits = None  # A twin of either key replaces both.
        return Serialization(sum(splits) if splits else factor or 1, splits, keys[splits_key if splits else factor_key])

    layers, ipus = pick("layers_per_ipu"), pick("ipus_per_replica")
    if keys["layers_per_ipu"] != "layers_per_ipu" and keys["ipus_per_replica"] == "ipus_per_replica":
        spread = layers == "auto" or (layers == [-1] and ipus != len(options.layers_per_ipu))
        ipus = ipus if spread else None
    ipus = ipus or (None if layers == "auto" else len(layers))
    proportion = pick("matmul_proportion")
    if isinstance(proportion, list) and len(proportion) == 1:
        proportion = proportion[0]
    own_layout = keys["layers_per_ipu"] != "layers_per_ipu" or keys["ipus_per_replica"] != "ipus_per_replica"
    inherited = own_layout and keys["matmul_proportion"] == "matmul_proportion"
    if inherited and isinstance(proportion, list) and len(proportion) != ipus:
        proportion, keys["matmul_proportion"] = 0.2, "inference_matmul_proportion"
    keys["output_mode"] = "output_mode" if training else "inference_output_mode"
    output_mode = getattr(options, keys["output_mode"])
    return Settings(
        options,
        training,
        layers_per_ipu=None if layers == "auto" else layers,
        ipus=ipus,
        replicas=pick("replication_factor"),
        iterations=pick("device_iterations"),
        accumulation=options.gradient_accumulation_steps if training else 1,
        matmul_proportion=proportion,
        embedding=serialization("embedding"),
        projection=serialization("projection"),
        output_mode=("final" if training else "all") if output_mode == "default" else output_mode,
        pipelined=options.execution == "pipelined" if options.execution else training,
        keys=keys,
    )


def inconsistencies(settings: Settings) -> Iterator[HalError]:
    """What is wrong among the options, whatever the model."""
    keys, options = settings.keys, settings.options
    lists = {
        keys["layers_per_ipu"]: None if settings.layers_per_ipu == [-1] else settings.layers_per_ipu,
        keys["matmul_proportion"]: settings.matmul_proportion,
        **{cut.key: cut.splits for cut in (settings.embedding, settings.projection)},
    }
    for key, values in lists.items():
        if isinstance(values, list) and len(values) != settings.ipus:
            count = f"a replica has {settings.ipus} IPUs" if settings.ipus else "the number of IPUs is left open"
            count += f", by {keys['ipus_per_replica' if options.ipus_per_replica else 'layers_per_ipu']}"
            yield IncompatibleIPUConfigError(
                f"{key}={values} has {len(values)} entries, but {count}",
                code="list-length",
                help=f"give one entry for each IPU, or set {keys['ipus_per_replica']}={len(values)}",
            )
    for layer, cut in (("embedding", settings.embedding), ("projection", settings.projection)):
        factor_key = cut.key.replace(f"serialized_{layer}_splits_per_ipu", f"{layer}_serialization_factor")
        if cut.splits is not None and (getattr(options, factor_key) or 1) > 1:
            yield ConfigError(f"{factor_key} and {cut.key} are both set", code="invalid-value", help="keep one of them")
    if (options.part is None) != (options.other_part_layers is None):
        yield ConfigError("part and other_part_layers go together", code="invalid-value", help="set both, or neither")


def for_part(settings: Settings, counts: list[int], encoder_layers: int) -> Settings:
    """One half of an encoder-decoder's settings. Each half is its own program, with IPUs numbered from 0."""
    key = settings.keys["layers_per_ipu"]
    cuts = [n for n in (1, 2, 4, 8, 16, 32) if n < len(counts) and sum(counts[:n]) == encoder_layers]
    if not cuts:
        raise IncompatibleIPUConfigError(
            f"{key}={counts} cannot be cut after the encoder's {encoder_layers} layers",
            code="layers-per-ipu",
            help="give the encoder 1, 2, 4 ... IPUs of its own, and the decoder at least one more",
        )
    halves = {"encoder": slice(cuts[-1]), "decoder": slice(cuts[-1], None)}
    mine, cut_layers = halves[str(settings.options.part)], {}
    for layer, cut, owner in (
        ("embedding", settings.embedding, "encoder"),
        ("projection", settings.projection, "decoder"),
    ):
        if cut.splits is not None and sum(cut.splits[halves[owner]]) != cut.factor:
            raise IncompatibleIPUConfigError(
                f"{cut.key}={cut.splits} puts parts outside the {owner}'s IPUs",
                code="serialization",
                help=f"the encoder has the first {cuts[-1]} IPUs, and the decoder the rest",
            )
        owned = owner == settings.options.part
        cut_layers[layer] = (
            cut._replace(splits=cut.splits and cut.splits[mine]) if owned else Serialization(1, None, cut.key)
        )
    proportion = settings.matmul_proportion
    return replace(
        settings,
        layers_per_ipu=counts[mine],
        ipus=len(counts[mine]),
        matmul_proportion=proportion[mine] if isinstance(proportion, list) else proportion,
        embedding=cut_layers["embedding"],
        projection=cut_layers["projection"],
    )
