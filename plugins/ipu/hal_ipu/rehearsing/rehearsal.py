"""One micro-batch on the CPU, which shows what PopTorch will meet when it captures the model."""

from __future__ import annotations

import hashlib
import itertools
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, field
from operator import eq
from typing import Any, Iterator, NamedTuple, Sequence

import torch
from torch import Tensor, nn
from torch.utils._pytree import tree_flatten

from hal.plugin import Request
from hal_ipu.config.settings import Settings
from hal_ipu.rehearsing.annotations import Annotations, Block
from hal_ipu.rehearsing.arithmetic import IpuArithmetic
from hal_ipu.rehearsing.backwards import needs_own_backward, recording_calls
from hal_ipu.rehearsing.batches import micro_batches
from hal_ipu.rehearsing.rewriting import Rewrites, Rewriting
from hal_ipu.rehearsing.tracking import Tracker

_PLAIN = (bool, int, float, complex, str, torch.dtype)


class Moment(NamedTuple):
    """A point in the run: how many modules had been called, and how many of the model's own blocks had begun."""

    calls: int
    blocks: int


@dataclass
class Rehearsal:
    """What the run showed. Weights and buffers are keyed by id."""

    calls: list[str]
    direct: set[str]
    """See `Tracker`."""
    blocks: list[Block]
    operators: dict[str, list[str]] = field(default_factory=dict)
    """The modules in which each operator ran."""
    first_uses: dict[int, Moment] = field(default_factory=dict)
    first_uses_of_inputs: list[Moment | None] = field(default_factory=list)
    scopes: dict[int, list[str]] = field(default_factory=dict)
    """For each tensor, the modules that were running at all of its uses, outermost first."""
    functions: set[type] = field(default_factory=set)
    """In training, the classes of `torch.autograd.Function` that the results depend on."""
    own_backwards: list[str] = field(default_factory=list)
    """The names of the functions whose backward is not the derivative of their forward."""
    written: set[int] = field(default_factory=set)
    """The buffers that forward changes in place."""
    temporaries: list[str] = field(default_factory=list)
    """The names of the buffers that forward replaces. The core has checked that they hold no state."""
    rewrites: Rewrites = field(default_factory=Rewrites)
    digest: str = ""
    """A digest of every constant that would be compiled in."""


def rehearse(request: Request, settings: Settings) -> Rehearsal:
    """Run the request's first micro-batch, and leave no trace."""
    rehearsal = _rehearse(request, settings, masks=is_half(request.model))
    if is_half(request.model) and not rehearsal.rewrites.masks:
        rehearsal = _rehearse(request, settings, masks=False)
    if rehearsal.functions:
        with recording_calls(rehearsal.functions) as calls:
            _rehearse(request, settings, masks=False)
        needing = {function for function, given in calls if needs_own_backward(function, given, request.model)}
        rehearsal.own_backwards = sorted(function.__name__ for function in needing)
    return rehearsal


def is_half(model: nn.Module) -> bool:
    """Whether the model computes in float16."""
    return any(weight.dtype == torch.float16 for weight in model.parameters())


def on_the_host(inputs: Sequence[Tensor], precision: str | None) -> list[Tensor]:
    """The inputs in the dtypes that are sent. The host converts them, as the device may lack their own dtypes."""
    dtype = getattr(torch, precision) if precision else None
    return [tensor.to("cpu", dtype if tensor.is_floating_point() else None) for tensor in inputs]


@contextmanager
def capturing() -> Iterator[None]:
    """Libraries such as transformers read a mask's values, to skip work, unless torch says that it is compiling."""
    compiler: Any = getattr(torch, "compiler", None)
    with ExitStack() as stack:
        if hasattr(compiler, "_compile_session_context"):
            stack.enter_context(compiler._compile_session_context())
        elif hasattr(compiler, "_is_compiling_flag"):
            stack.callback(setattr, compiler, "_is_compiling_flag", compiler._is_compiling_flag)
            compiler._is_compiling_flag = True
        yield


def _rehearse(request: Request, settings: Settings, masks: bool) -> Rehearsal:
    model, module, tracker, annotations = request.model, request.module, Tracker(), Annotations()
    rehearsal, rewriting = Rehearsal(tracker.calls, tracker.direct, annotations.blocks), Rewriting(masks)
    inputs = on_the_host(micro_batches(request.inputs or (), settings.batch_factor)[0], request.config.precision)
    buffers = dict(model.named_buffers(remove_duplicate=False))
    earlier = {id(buffer): buffer.data for buffer in buffers.values()}
    try:
        for buffer in buffers.values() if settings.training else ():
            buffer.data = earlier[id(buffer)].clone()
        recorder = _Recorder(tracker, rehearsal, [*inputs, *model.parameters(), *buffers.values()])
        gradients = torch.enable_grad() if settings.training else torch.no_grad()
        with gradients, capturing(), annotations.listening(), tracker.following(model), rewriting, recorder:
            results = module.compute(inputs)  # type: ignore[operator]
        rehearsal.functions = _functions_behind(results)
        for buffer in buffers.values() if settings.training else ():
            if id(buffer) in recorder.written or not _same(buffer, earlier[id(buffer)]):
                rehearsal.written.add(id(buffer))
    finally:
        for name, buffer in buffers.items():
            buffer.data = earlier[id(buffer)]
            owner, _, key = name.rpartition(".")
            if model.get_submodule(owner)._buffers[key] is not buffer:
                model.get_submodule(owner)._buffers[key] = buffer
                rehearsal.temporaries.append(name)
    rehearsal.first_uses_of_inputs = [rehearsal.first_uses.pop(id(tensor), None) for tensor in inputs]
    for tensor in constants_of(model, rehearsal).values():
        recorder.digest.update(_bytes(tensor))
    rehearsal.rewrites, rehearsal.digest = rewriting.needed(results), recorder.digest.hexdigest()[:24]
    return rehearsal


def _functions_behind(results: Sequence[Tensor]) -> set[type]:
    pending: list[Any] = [result.grad_fn for result in results]
    seen = set()
    while pending:
        if (node := pending.pop()) is not None and node not in seen:
            seen.add(node)
            pending += (earlier for earlier, _ in node.next_functions)
    classes = {getattr(node, "_forward_cls", None) for node in seen}
    return {cls for cls in classes if cls and not cls.__module__.startswith("torch.")}


def tensors_of(model: nn.Module, remove_duplicate: bool = True) -> dict[str, Tensor]:
    """A module's parameters and buffers."""
    parameters = model.named_parameters(remove_duplicate=remove_duplicate)
    return {**dict(parameters), **dict(model.named_buffers(remove_duplicate=remove_duplicate))}


def changing_integers(model: nn.Module, rehearsal: Rehearsal) -> dict[str, str]:
    """The buffers of integers that forward writes to, each with the innermost module around all its uses."""
    written = {name: each for name, each in model.named_buffers() if id(each) in rehearsal.written}
    return {name: rehearsal.scopes[id(each)][-1] for name, each in written.items() if not each.is_floating_point()}


def constants_of(model: nn.Module, rehearsal: Rehearsal) -> dict[str, Tensor]:
    """The tensors that PopTorch compiles in: the model's integer and boolean tensors that forward only reads."""
    tensors, read = tensors_of(model), rehearsal.first_uses.keys() - rehearsal.written
    return {name: tensor for name, tensor in tensors.items() if id(tensor) in read and not tensor.is_floating_point()}


class _Recorder(IpuArithmetic):
    """Any tensor is a constant, unless it is one of the `given` or the result of an operator."""

    def __init__(self, tracker: Tracker, rehearsal: Rehearsal, given: Sequence[Tensor]) -> None:
        super().__init__(tracker)
        self.digest = hashlib.sha256()
        self.written: set[int] = set()
        self._rehearsal, self._given, self._computed = rehearsal, set(map(id, given)), set(map(_address, given))

    def __torch_dispatch__(self, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        rehearsal, name = self._rehearsal, op.overloadpacket.__name__
        users = rehearsal.operators.setdefault(name, [])
        if self.tracker.current not in users:
            users.append(self.tracker.current)
        self.digest.update(name.encode())
        for leaf in tree_flatten((args, kwargs))[0]:
            if isinstance(leaf, _PLAIN):
                self.digest.update(f" {leaf!r}".encode())
            elif isinstance(leaf, Tensor) and id(leaf) in self._given:
                rehearsal.first_uses.setdefault(id(leaf), Moment(len(rehearsal.calls), len(rehearsal.blocks)))
                both = zip(rehearsal.scopes.get(id(leaf), self.tracker.inside), self.tracker.inside)
                rehearsal.scopes[id(leaf)] = [own for own, _ in itertools.takewhile(lambda pair: eq(*pair), both)]
            elif isinstance(leaf, Tensor) and (name == "lift_fresh" or _address(leaf) not in self._computed):
                self.digest.update(_bytes(leaf))
        if op._schema.is_mutable and args and isinstance(args[0], Tensor):
            self.written.update(map(id, (args[0], args[0]._base)))
        result = super().__torch_dispatch__(op, types, args, kwargs)
        self._computed.update(_address(leaf) for leaf in tree_flatten(result)[0] if isinstance(leaf, Tensor))
        return result


def _address(tensor: Tensor) -> int:
    return id(tensor) if tensor.is_sparse else tensor.untyped_storage().data_ptr()


def _bytes(tensor: Tensor) -> bytes:
    return tensor.detach().to_dense().contiguous().view(-1).view(torch.uint8).numpy().tobytes()


def _same(first: Tensor, second: Tensor) -> bool:
    return _bytes(first) == _bytes(second)
