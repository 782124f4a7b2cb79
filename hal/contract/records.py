"""What plugins tell the core about themselves."""

from __future__ import annotations

import copy
from collections import defaultdict
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, Callable, Literal, Mapping, Sequence, Union

from hal.contract.options import Options
from hal.errors import HalError, HalWarning

if TYPE_CHECKING:
    from torch import Tensor
    from torch.optim import Optimizer

Status = Literal["ready", "simulated", "compile-only", "run-only", "busy", "unavailable"]


@dataclass(frozen=True)
class Backend:
    """A backend's name and abilities."""

    name: str
    description: str = ""
    aliases: tuple[str, ...] = ()
    contract: int = 1
    """The version of the plugin contract that the backend was written for."""
    options: type[Options] = Options
    precisions: tuple[str, ...] = ("float32",)
    """The values of `Config.precision` that it accepts."""
    mixed_precisions: tuple[str, ...] = ()
    """The precisions that it applies itself, operator by operator. For the others, the core converts the model."""
    device_kinds: tuple[str, ...] = ()
    """Kinds of device it could have, such as "cuda": naming one that is absent is not a misspelling."""
    ir_stages: tuple[str, ...] = ()
    """The stages that `Executable.ir` can print."""
    training: bool = False
    """Whether it trains by itself, from `Request.training`. For any other, the core makes graphs that train."""
    fallback: bool = False
    """Whether it accepts `fallback=True`."""
    needs_model: bool = False
    """Whether it cannot work from a model's graph. Its artifacts then hold the pickled model, and need trust."""
    thread_safe: bool = False
    """Whether `Executable.run` may be entered by several threads. If not, calls take turns."""
    fork_safe: bool = False
    timeout: float = 600.0
    """Seconds that a native compiler may take, unless the config says otherwise."""
    symbolic_sizes: bool = False
    """Whether one executable can take many sizes. See `Request.symbolic_shapes`."""
    own_threads: bool = False
    """Whether it runs on threads of its own, as many as `Request.threads`. For any other, the core sets PyTorch's."""
    switches_slowly: bool = False
    """Whether going from one executable to another takes long. The decode program then also does the prefill."""
    resident_buffers: bool = False
    """Whether its executables honour `Request.resident_inputs` and `Request.resident_results`."""
    in_place_cache: bool = False
    """Whether a step costs nothing for the rows of a KV cache that it does not index, or the positions that it masks.

    An engine then passes it one large cache. Any other backend gets a cache of just the rows and positions in use.
    """


@dataclass(frozen=True)
class Device:
    """One row of `hal devices`. `reason` says why a device is not ready, and `help` what to do."""

    name: str
    status: Status = "ready"
    reason: str | None = None
    help: str | None = None
    description: str = ""
    backend: str = ""
    """Filled in by the core."""
    memory: int | None = None
    """In bytes."""


@dataclass(frozen=True)
class Target:
    """One row of `hal devices --targets`: a kind of machine that a backend compiles for, which need not be here."""

    name: str
    """What `Config.target` takes. After a "[" or a ":" it is only a pattern for people, as in "aarch64[:CPU]"."""
    device: str
    """The kind of device that runs its code there, such as "cpu"."""
    description: str = ""
    backend: str = ""
    """Filled in by the core."""

    @property
    def family(self) -> str:
        """What every such target's name has before any colon."""
        return self.name.partition("[")[0].partition(":")[0]


@dataclass(frozen=True)
class Toolchain:
    """What compiled code depends on, beside the request."""

    versions: Mapping[str, str]
    """By tool; see `installed`."""
    target: str = ""
    """The kind of hardware; see `host_cpu`."""


@dataclass(frozen=True)
class Table:
    """Facts for `hal check` to show. A float cell is a share of 1, drawn as a bar.

    The numbers in a column named "bytes" are shown in MiB.
    """

    title: str
    columns: Sequence[str]
    rows: Sequence[Sequence[str | int | float]]
    caption: str = ""


@dataclass(frozen=True)
class Batching:
    """The device cuts every input into `factor` equal micro-batches along dimension 0."""

    factor: int
    join: Callable[[Sequence[Tensor]], Tensor]
    """Makes one result from that result of each micro-batch."""
    explanation: str = ""
    """Where the factor comes from, for the error about a batch that it does not divide."""
    updates: int = 1
    """In training, the weight updates in one call. Each takes the mean gradient of its share of the micro-batches."""
    update: Callable[[Training], object] | None = None
    """Takes one of those in PyTorch, if the device does more than `optimizer.step()`, such as clipping gradients."""
    processes: int = 1
    """How many processes share in that mean. With several, no step can be verified."""


@dataclass(frozen=True)
class Training:
    """What a training step works on.

    `Executable.run` takes the step. It writes the new values into `tensors`, or keeps them for `read_weights`.
    """

    optimizer: Optimizer
    """Its settings may change between calls."""
    tensors: Mapping[str, Tensor]
    """By their names in `request.model`: the parameters that the optimizer holds, and the buffers."""
    loss: int = 0
    """The position of the loss among the flat results, once the inputs are known."""

    def over(self, tensors: Mapping[str, Tensor]) -> Training:
        """The same for other tensors of these names, with a copy of the optimizer and of its state."""
        twins, original = {id(self.tensors[name]): tensor for name, tensor in tensors.items()}, self.optimizer
        state = {twins[id(p)]: copy.deepcopy(own) for p, own in original.state.items() if id(p) in twins}
        optimizer: Any = object.__new__(type(original))
        # A scheduler wraps step() on the instance, and that wrapper steps the original.
        vars(optimizer).update({key: copy.copy(value) for key, value in vars(original).items() if not callable(value)})
        optimizer.param_groups = [{**g, "params": [twins[id(p)] for p in g["params"]]} for g in original.param_groups]
        optimizer.state = defaultdict(dict, state)
        return Training(optimizer, tensors, self.loss)


Finding = Union[HalError, HalWarning, Table]
