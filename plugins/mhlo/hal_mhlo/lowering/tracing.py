"""Symbolic tensors that record primitives into a graph.

Rules are ordinary torch code. A `Value` stands for something computed at run time; any other tensor is a
constant, so whatever depends on constants alone is simply computed, now, by PyTorch.
"""

from __future__ import annotations

import hashlib
from collections import ChainMap
from contextlib import contextmanager
from contextvars import ContextVar
from typing import Any, Callable, Iterator, NamedTuple, Sequence

import torch
from torch import Tensor, fx
from torch.fx.passes.shape_prop import TensorMetadata

from hal_mhlo.kernels.specs import Cpu, Spec


class _Operators:
    """`torch.ops.aten`, except that a name which this torch lacks gives a stand-in that no graph holds."""

    def __init__(self, namespace: object) -> None:
        self._namespace = namespace

    def __getattr__(self, name: str) -> Any:
        found = getattr(self._namespace, name, None)
        result = found if isinstance(found, torch._ops.OpOverload) else _Operators(found)
        setattr(self, name, result)
        return result


# Operators come and go between torch releases; a rule for one that is gone must not break the others.
aten: Any = _Operators(torch.ops.aten)
_CPU = torch.device("cpu")
_CURRENT: ContextVar[Tracer] = ContextVar("tracer")

_NAMES = "permute reshape broadcast_to cat mm bmm rsqrt neg flip"
PREPARABLE = frozenset(
    {getattr(aten, name).default for name in _NAMES.split()}
    | {getattr(aten, name).Tensor for name in ("slice", "add", "sub", "mul", "div")}
    | {torch.ops.prims.convert_element_type.default}
)
"""The primitives that may be applied to weights ahead of the calls. A node made so has `meta["fixed"]`."""


class Unsupported(Exception):
    """An operator, or this use of it, has no lowering. The message, if any, says why."""


class Target(NamedTuple):
    """What the program is being lowered for."""

    lowering: str
    runtime: str
    on_cpu: bool
    bfloat16: bool
    """Whether float32 products are to take their operands in bfloat16."""
    winograd: bool
    lent: bool = False
    """Whether the weights are read in place, so that any other layout of them costs extra memory."""
    shaders: bool = False
    """Whether the code goes through SPIR-V."""
    has_float64: bool = True
    kernels: Cpu | None = None
    """The CPU, if hal's own kernels are to be used."""
    quantized: bool = False
    """Whether what multiplies int8 weights may be rounded to 16 bits."""
    is_nvidia: bool = False
    """Whether XLA compiles for NVIDIA's GPUs."""
    tf32: bool = False
    """Whether float32 products may round their operands to TF32."""
    cudnn: int = 0
    """The GPU's compute capability, such as 90, if attention may be a call of cuDNN."""
    decodes: bool = False
    """Whether the program is a decode step. Its rows are few and unrelated, each with its own row of the cache."""

    @property
    def is_xla_cpu(self) -> bool:
        """Whether the choices that were tuned for XLA's CPU code apply."""
        return self.runtime == "xla" and self.on_cpu

    @property
    def is_xla_accelerator(self) -> bool:
        """Whether XLA compiles for a device that has units for 16-bit products, and is slow to launch a kernel."""
        return self.runtime == "xla" and not self.on_cpu


class Guard(NamedTuple):
    """A condition that eager PyTorch would check. The program returns whether each one held."""

    message: str
    is_index: bool
    place: fx.Node | None


class Value(Tensor):
    """A tensor with a shape and a dtype, a graph node, and no data. It is never empty."""

    tracer: Tracer
    node: fx.Node
    aliased = False

    __torch_function__ = torch._C._disabled_torch_function_impl  # type: ignore[assignment]

    @staticmethod
    def __new__(cls, tracer: Tracer, node: fx.Node, shape: Sequence[int], dtype: torch.dtype) -> Value:
        value = Tensor._make_wrapper_subclass(cls, shape, dtype=dtype, device=_CPU)
        value.tracer, value.node = tracer, node
        return value

    def twin(self) -> Value:
        """Another object for the same value, as the dispatcher wants a new one from each operator."""
        return Value(self.tracer, self.node, self.shape, self.dtype)

    @classmethod
    def __torch_dispatch__(cls, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:  # type: ignore[override]
        return values_in((args, kwargs))[0].tracer.apply(op, args, kwargs or {})

    def __repr__(self) -> str:  # type: ignore[override]
        return f"Value({self.dtype}, {list(self.shape)})"


def values_in(arguments: Any) -> list[Value]:
    """The values among nested arguments."""
    return [leaf for leaf in leaves(arguments) if isinstance(leaf, Value)]


def leaves(arguments: Any) -> list[Any]:
    """The leaves of nested arguments. It runs for every primitive, for which pytree is too slow."""
    if not isinstance(arguments, (tuple, list, dict)):
        return [arguments]
    return [
        leaf for each in (arguments.values() if isinstance(arguments, dict) else arguments) for leaf in leaves(each)
    ]


def is_constant(arguments: Any) -> bool:
    """Whether nested arguments hold no value."""
    return not values_in(arguments)


class Tracer:
    """The graph being built, with its constants, random draws and guards."""

    def __init__(
        self,
        apply: Callable[[Any, Sequence[Any], dict[str, Any]], Any],
        target: Target,
        expansions: dict[Any, Callable[..., Tensor]],
    ) -> None:
        self.apply = apply
        self.target = target
        self._expansions = expansions
        self.graph = fx.Graph()
        self.constants: dict[fx.Node, Tensor] = {}
        self.draws: dict[fx.Node, Callable[[], Tensor]] = {}
        self.kernels: dict[tuple[Spec, int], fx.Node] = {}
        self.guards: ChainMap[fx.Node, Guard] = ChainMap()
        """With a map for each loop or branch that is open, innermost first."""
        self.place: fx.Node | None = None
        """The captured node that is being lowered."""
        self.sensitive: set[fx.Node] = set()
        """The captured nodes whose results must be as exact as eager's."""
        self._known: dict[Any, fx.Node] = {}

    @staticmethod
    def current() -> Tracer:
        """The tracer that is `active`."""
        return _CURRENT.get()

    @contextmanager
    def active(self) -> Iterator[None]:
        """Make this the `current` tracer, for rules that have no value to find a tracer by, such as a loop's."""
        token = _CURRENT.set(self)
        try:
            yield
        finally:
            _CURRENT.reset(token)

    def argument(self, name: str, shape: Sequence[int], dtype: torch.dtype) -> Value:
        """A new argument of the program."""
        return Value(self, _typed(self.graph.placeholder(name), shape, dtype), shape, dtype)

    def value_of(self, node: fx.Node) -> Value:
        """A node's result, in the type that the program carries it in."""
        return Value(self, node, node.meta["tensor_meta"].shape, node.meta["tensor_meta"].dtype)

    def draw(self, make: Callable[[], Tensor], shape: Sequence[int], dtype: torch.dtype) -> Value:
        """An argument that `make` fills before each call, from PyTorch's generator."""
        value = self.argument(f"random_{len(self.draws)}", shape, dtype)
        self.draws[value.node] = make
        return value

    def launch(self, spec: Spec, operands: int) -> fx.Node:
        """An argument that tells a call where this kernel's code is, and how many threads it has."""
        if (spec, operands) not in self.kernels:
            self.kernels[spec, operands] = self.argument("kernel", [2], torch.int64).node
            self.kernels[spec, operands].meta["spec"] = spec
        return self.kernels[spec, operands]

    def emit(
        self, op: Any, args: Sequence[Any], kwargs: dict[str, Any], shape: Sequence[int], dtype: torch.dtype
    ) -> Tensor:
        """Apply a primitive, in the way that the target needs."""
        if op not in self._expansions:
            return self.record(op, args, kwargs, shape, dtype)
        expansion = self._expansions.pop(op)
        try:
            return expansion(*args, **kwargs)
        finally:
            self._expansions[op] = expansion

    def record(
        self, op: Any, args: Sequence[Any], kwargs: dict[str, Any], shape: Sequence[int], dtype: torch.dtype
    ) -> Value:
        """Add a primitive, unless the graph already has the same one."""
        arguments = tuple(self._argument(arg) for arg in args)
        key = (op, *arguments)
        if key not in self._known:
            node = self._known[key] = _typed(self.graph.call_function(op, _listed(arguments), kwargs), shape, dtype)
            node.meta["fixed"] = op in PREPARABLE and not kwargs and all(map(is_fixed_node, node.all_input_nodes))
            node.meta["place"] = self.place
        return Value(self, self._known[key], shape, dtype)

    def node_of(self, tensor: Tensor) -> fx.Node:
        """The node for a value or a constant, which may be complex."""
        if tensor.is_complex() and not isinstance(tensor, Value):
            tensor = torch.view_as_real(tensor.resolve_conj())
        return self.lift(tensor).node

    def lift(self, tensor: Tensor) -> Value:
        """A constant as a value: a literal if all its elements are alike, or else an argument."""
        if isinstance(tensor, Value):
            return tensor
        core = tensor[tuple(slice(None) if stride else slice(1) for stride in tensor.stride())]
        core = core.resolve_conj().resolve_neg().clone(memory_format=torch.contiguous_format)
        data = torch.as_strided(core, (core.numel(),), (1,)).view(torch.uint8).view(core.numel(), -1)
        if bool((data == data[:1]).all()):
            core, data = core.flatten()[0].clone(), data[:1]
        key = (core.dtype, core.shape, hashlib.blake2b(data.numpy().data).digest())
        if key not in self._known:
            if core.dim() == 0:
                node = self.graph.call_function(aten.lift_fresh_copy.default, (machine_typed(core),))
            else:
                node = self.graph.placeholder(f"constant_{len(self.constants)}")
                self.constants[node] = core
            node.meta["fixed"] = True
            self._known[key] = _typed(node, core.shape, core.dtype)
        value = Value(self, self._known[key], core.shape, core.dtype)
        if core.shape == tensor.shape:
            return value
        return self.record(aten.broadcast_to.default, (value, list(tensor.shape)), {}, tensor.shape, tensor.dtype)

    def _argument(self, arg: Any) -> Any:
        if isinstance(arg, Tensor):
            if arg.is_complex():
                raise Unsupported("on complex numbers")
            return self.lift(arg).node
        if arg is torch.uint8:
            return torch.int8
        return tuple(map(self._argument, arg)) if isinstance(arg, (list, tuple)) else arg


def is_fixed_node(node: fx.Node) -> bool:
    """Whether a node depends on weights and constants alone, through `PREPARABLE` primitives."""
    return bool(node.meta.get("fixed"))


def operator_name(node: fx.Node) -> str:
    """Such as "add" for `aten.add.Tensor`. Empty unless the node calls one of torch's operators."""
    return str(getattr(getattr(node.target, "overloadpacket", None), "__name__", ""))


def dtype_name(dtype: torch.dtype) -> str:
    """Such as "float32"."""
    return str(dtype).removeprefix("torch.")


def machine_typed(tensor: Tensor) -> Tensor:
    """A tensor as programs take it: uint8 as int8, and complex numbers as pairs in a last dimension."""
    if tensor.is_complex():
        return torch.view_as_real(tensor)
    return tensor.view(torch.int8) if tensor.dtype == torch.uint8 else tensor


def from_machine_type(tensor: Tensor, dtype: torch.dtype) -> Tensor:
    """The inverse of `machine_typed`."""
    return torch.view_as_complex(tensor) if dtype.is_complex else tensor.view(dtype)


def _listed(arguments: tuple[Any, ...]) -> tuple[Any, ...]:
    """torch-mlir's importer takes lists, where a key needs tuples."""
    return tuple(list(argument) if isinstance(argument, tuple) else argument for argument in arguments)


def _typed(node: fx.Node, shape: Sequence[int], dtype: torch.dtype) -> fx.Node:
    if dtype.is_complex:
        shape, dtype = [*shape, 2], dtype.to_real()
    dtype = torch.int8 if dtype == torch.uint8 else dtype
    node.meta["tensor_meta"] = TensorMetadata(torch.Size(shape), dtype, False, (), None, False, {})
    return node
