"""The kind of source whose gradients the core takes. Its weights are arguments of every call, as they keep changing."""

from __future__ import annotations

import functools
from contextlib import contextmanager
from typing import Any, Collection, Iterator, Mapping, NamedTuple, Sequence

import torch
from torch import Tensor, nn
from torch.optim import Optimizer

from hal._torch.autograd import has_backward_hooks, without_checkpointing
from hal._torch.eager import without_operator_modes
from hal._torch.tracing import PlainKernels, require_graphs
from hal.errors import IncompatibleConfigError
from hal.frontend.calls import Call
from hal.frontend.eager import EagerRun
from hal.frontend.effects import Effect, recorded_slots
from hal.frontend.encoders import follow_fast_path
from hal.frontend.flat import FlatModule, in_precision
from hal.frontend.results import ResultSpec
from hal.frontend.shadow import Slot, slots, twin
from hal.frontend.source import Source
from hal.frontend.tensors import is_dense, laid_out, plain, strides_of
from hal.frontend.watching import TypeMarks
from hal.jobs.train.setup import optimizer_for, with_loss


class TrainableSource(Source):
    """With an optimizer each call is a step. Without one, a call's results have gradients."""

    keeps_modes = tracks_gradients = True
    why_fixed_sizes = "training has no symbolic sizes"
    weight_marks = TypeMarks

    def __init__(self, model: nn.Module, optimizer: Optimizer | None) -> None:
        require_graphs("use a backend that trains by itself")
        self.optimizer = optimizer
        super().__init__(model)

    def _read(self, state: Collection[str], mutating: bool, effects: tuple[Effect, ...]) -> None:
        if self.optimizer is not None:
            optimizer_for(self.model, self.optimizer)  # It raises if the two no longer fit.
        _refuse_untrainable(self.model)
        super()._read(state, mutating, effects)
        first: dict[int, tuple[str, Tensor]] = {}
        for name, slot in slots(self.model).items():
            if name not in self.state and name not in recorded_slots(effects):
                first.setdefault(id(slot.tensor), (name, slot.tensor))
        self.weights = dict(first.values())
        """The caller's own tensors, but for the state. A tied weight stands once."""
        self.tracked = {name for name, tensor in self.weights.items() if tensor.requires_grad}

    def run_eager(self, call: Call) -> EagerRun:
        with plain_kernels():
            run = super().run_eager(call)
        return run if self.optimizer is None else with_loss(run)


class Function:
    """The model as a pure function of its *primals*: a call's flat tensors, and then its weights."""

    def __init__(self, source: TrainableSource, call: Call, results: ResultSpec, precision: torch.dtype | None) -> None:
        self.model, every = source.reference, slots(source.reference)
        self.names = [*call.spec.tensor_names(), *source.weights]
        self.result_names = results.names
        self.has_gradients = call.spec.tracked is not None
        """False for a call under `no_grad()`."""
        self.tracked = sorted({call.spec.positions[index] for index in call.spec.tracked or ()})
        """The places of the primals that require a gradient."""
        self.tracked += [
            place for place, name in enumerate(source.weights, len(call.tensors)) if name in source.tracked
        ]
        self.module_names: dict[int, str] = {}
        """The names of the modules of the copy that was bound last, by identity."""
        self._weights = [every[name].tensor for name in source.weights]
        self._state = [every[name].tensor for name in source.state]
        self._flat = functools.partial(FlatModule, call=call.spec, results=results, precision=precision)
        self._precision, self._ordinary_encoders = precision, call.spec.context.ordinary_encoders
        self._slot_names = {**dict(enumerate(source.weights, len(call.tensors))), **state_places(call)}

    def primals(self, inputs: Sequence[Tensor], tracked: Collection[int] = ()) -> list[Tensor]:
        """The primals for a call with these tensors, contiguous. Those at the `tracked` places require a gradient."""
        every = enumerate((*inputs, *self._weights))
        return [plain(tensor).detach().requires_grad_(place in tracked) for place, tensor in every]

    def bound(self, primals: Sequence[Tensor]) -> Bound:
        """A copy of the model that computes from these primals."""
        count = len(primals) - len(self._weights)
        memo: dict[int, Any] = {id(tensor): tensor for tensor in self._state}  # The flat module replaces them.
        for own, given in zip(self._weights, primals[count:]):
            memo[id(own)] = laid_out(in_precision(given, self._precision), strides_of(own))
        with without_operator_modes():
            model = twin(self.model, lambda name, tensor: tensor, memo)
        follow_fast_path(model, self._ordinary_encoders)
        self.module_names = {id(module): name for name, module in model.named_modules()}
        every = slots(model)
        held = {place: every[name] for place, name in self._slot_names.items()}
        return Bound(self._flat(model), primals[:count], held)


class Bound(NamedTuple):
    """A copy of the model for one run. `slots` has the slot of each primal that is a weight or state, by place."""

    module: FlatModule
    inputs: Sequence[Tensor]
    slots: Mapping[int, Slot]

    def compute(self) -> tuple[Tensor, ...]:
        """The flat results, in the precision that they were computed in. The copy keeps its new state."""
        results = self.module.compute(self.inputs)
        for place, result in self.module.results.carried:
            self.slots[place].holder[self.slots[place].key] = results[result]
        return results

    def converted(self, results: Sequence[Tensor]) -> list[Tensor]:
        """The results in the model's own dtypes."""
        return [result.to(dtype) for result, dtype in zip(results, self.module.results.dtypes)]

    def held(self) -> dict[int, Tensor]:
        """The weights and the state as the copy has them now, by place. A custom backward may write to them."""
        return {place: slot.tensor for place, slot in self.slots.items()}


def state_places(call: Call) -> dict[int, str]:
    """The names of the model's state, by the places of those tensors in the call."""
    return dict(zip(reversed(call.spec.positions), reversed(call.spec.state)))


@contextmanager
def plain_kernels() -> Iterator[None]:
    """Switch off fused layers, which hide their dropout and backward, and checkpointing, which draws twice."""
    with PlainKernels(), without_checkpointing():
        yield


def _refuse_untrainable(model: nn.Module) -> None:
    for name, module in model.named_modules():
        if isinstance(module, nn.parallel.DistributedDataParallel):
            raise IncompatibleConfigError(
                f"{name or 'the model'} is a DistributedDataParallel, whose exchange of gradients cannot be compiled",
                help="wrap the compiled model instead: DistributedDataParallel(hal.compile(model, gradients=True))",
            )
        if getattr(vars(module).get("forward"), "hal_replaces", [module])[0] is not module:
            message = f"{name} is compiled already, and cannot be traced as part of a model that trains"
            raise IncompatibleConfigError(message, help="put its .original there, or compile only the other parts")
        if has_backward_hooks(module):
            raise IncompatibleConfigError(
                f"{name or 'the model'} has a backward hook, which a compiled backward cannot call",
                help="hook the parameters or the compiled model instead",
            )
    for name, slot in slots(model).items():
        if not is_dense(slot.tensor):
            message = f"{name} is a sparse, quantized or wrapped tensor, which a model that trains cannot have"
            raise IncompatibleConfigError(message, help="make it dense, or compile only the modules that have none")
