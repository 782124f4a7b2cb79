"""The one argument of most hooks."""

from __future__ import annotations

from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any, Callable

from hal.errors import PluginError

if TYPE_CHECKING:
    from torch import Tensor, dtype, nn

    from hal.config.schema import Config
    from hal.contract.records import Device, Training
    from hal.graph import Graph


@dataclass
class LazyGraph:
    """A graph that is made on demand, once for all routes."""

    make: Callable[[], Graph]
    made: Graph | None = None


@dataclass(frozen=True, eq=False)
class Request:
    """A model, its config and, once they are known, its example inputs."""

    model: nn.Module
    """A copy of the caller's model, in the config's precision and quantization and, unless it trains, in eval mode.

    A backend may change its modules or move it, but must not write into its tensors: their memory is the caller's.
    """
    config: Config
    options: Any
    """An instance of the backend's `Options` class."""
    device: Device | None
    """None only before availability is asserted, when the backend has no such device."""
    timeout: float
    inputs: tuple[Tensor, ...] | None = None
    """Flat, contiguous examples that share no memory."""
    input_names: tuple[str, ...] = ()
    training: Training | None = None
    route: str | None = None
    """One of the names from `hal_routes`."""
    shared: dict[Any, Any] = field(default_factory=dict, repr=False)
    """For what all variants share, such as weights on the device. It is a new dict when weights change."""
    carried: tuple[tuple[int, int], ...] = ()
    """Donated inputs: each pair is an input whose handle the run uses up, and the result that takes its place."""
    resident_inputs: tuple[int, ...] = ()
    """For a backend with `resident_buffers`: the inputs that are handles, which the run only reads."""
    resident_results: tuple[int, ...] = ()
    """For a backend with `resident_buffers`: the results, beside the carried ones, that it returns as handles."""
    symbolic_shapes: tuple[tuple[int | str, ...], ...] | None = None
    """For a backend with `symbolic_sizes`: each input's shape, with text such as "s0" for a size that varies.

    The executable must then take every such size, 1 too. In `inputs` those sizes are all 2 or more.
    """
    lends_weights: bool = False
    """Whether the executable may read the weights where they lie, instead of keeping a copy."""
    runs_seldom: bool = False
    """Whether its calls are few beside those of another program, so that a quick compilation is worth slower code."""
    atomic: bool = False
    """Whether the carried state is to outlive a run that fails. See `Executable.recover`."""
    generates: bool = False
    """Whether the request is a part of generation. Its carried state is then a KV cache, which is seldom read back."""
    result_dtypes: tuple[dtype, ...] = ()
    """The dtypes of `module`'s results."""
    lasting: dict[Any, Any] = field(default_factory=dict, repr=False)
    """For what all programs of one compiled model share, whatever becomes of its weights, such as a device."""
    _module: nn.Module | None = field(default=None, repr=False)
    _graph: LazyGraph | None = field(default=None, repr=False)

    @property
    def threads(self) -> int:
        """CPU threads for a call: the config's, or else PyTorch's. If those change, the executable is refreshed."""
        from hal.threads import followed_threads

        return self.config.threads or followed_threads()

    @property
    def module(self) -> nn.Module:
        """`model`, as its child "model", behind a forward from flat tensors to a tuple of tensors.

        It has no side effects: whatever the model mutates is an extra input and an extra result. Its method
        `compute(inputs)` is forward without the conversion of the results from the config's precision.
        """
        if self._module is None:
            raise _too_early("module")
        return self._module

    def graph(self) -> Graph:
        """`module` as a functional Core ATen graph, with weights as arguments. See also `hal_decompositions`."""
        if self._graph is None:
            raise _too_early("graph()")
        self._graph.made = self._graph.made or self._graph.make()
        return self._graph.made

    @property
    def _captured(self) -> Graph | None:
        """The graph, if the backend has asked for it."""
        return self._graph.made if self._graph else None


def _too_early(name: str) -> PluginError:
    message = f"request.{name} was read before the inputs were known"
    return PluginError(message, help="use request.model while request.inputs is None")
