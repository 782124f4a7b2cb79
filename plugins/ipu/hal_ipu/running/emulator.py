"""The plan on the CPU, under the IPU's visible rules. It says nothing about speed or memory."""

from __future__ import annotations

import warnings
from contextlib import ExitStack
from typing import Any, Mapping, Sequence

import torch
from torch import Tensor

from hal import HalWarning
from hal.plugin import Executable, Request, Training, eager_backward, eager_errors
from hal_ipu.rehearsing.arithmetic import IpuArithmetic
from hal_ipu.rehearsing.batches import join, micro_batches
from hal_ipu.running.prepared import Prepared
from hal_ipu.running.updates import adopt_checkpoint, update


class Emulator(Executable):
    """Runs micro-batch by micro-batch."""

    def __init__(self, request: Request) -> None:
        self._prepared = prepared = Prepared(request, _product_in_parts)
        self._settings = prepared.plan.settings
        self._training = request.training
        self._own: Training | None = None
        """The device's weights and optimizer, once it has taken them."""
        variables = {id(piece.tensor) for piece in prepared.pieces}
        self._constants = [(each, each.clone()) for each in prepared.model.buffers() if id(each) not in variables]
        self._warned = False
        seed = request.options.seed
        self._random_state = None if seed is None else torch.Generator().manual_seed(seed).get_state()

    def run(self, inputs: Sequence[Tensor]) -> Sequence[Tensor]:
        prepared, arithmetic = self._prepared, IpuArithmetic()
        batches = micro_batches(prepared.sent(inputs), self._settings.batch_factor)
        with ExitStack() as stack:
            if self._random_state is not None:  # With a seed, the device has a generator of its own.
                stack.enter_context(torch.random.fork_rng(devices=[]))
                torch.set_rng_state(self._random_state)
                stack.callback(lambda: setattr(self, "_random_state", torch.get_rng_state()))
            stack.enter_context(eager_errors())
            stack.enter_context(arithmetic.tracker.following(prepared.model))
            if self._training is None:
                with torch.no_grad(), arithmetic:
                    results: list[Sequence[Tensor]] = [prepared.compute(batch) for batch in batches]
            else:
                results = self._train(self._training, batches, arithmetic)
        if arithmetic.overflow and not self._warned:
            self._warned = True
            remedy = "rescale the values there, or keep that part of the model in float32"
            warnings.warn(HalWarning(arithmetic.overflow, code="overflow", help=remedy), stacklevel=2)
        return prepared.received([join(self._settings, parts) for parts in zip(*results)])

    def refresh(self, request: Request) -> bool:
        if not self._prepared.has_constants_of(request.model):
            return False
        self._prepared.point_at(request.model)
        self._training = request.training
        return True

    def read_weights(self) -> Mapping[str, Tensor]:
        own, callers = self._own.tensors if self._own else {}, self._training.tensors if self._training else {}
        return {name: tensor.detach() for name, tensor in own.items() if not tensor.equal(callers[name].cpu())}

    def release_optimizer(self) -> Mapping[str, Mapping[str, Any]]:
        own, self._own = self._own, None
        if own is None:
            return {}
        return {name: own.optimizer.state[each] for name, each in own.tensors.items() if each in own.optimizer.state}

    def _train(
        self, callers: Training, batches: list[list[Tensor]], arithmetic: IpuArithmetic
    ) -> list[Sequence[Tensor]]:
        """Each device iteration is one update, by the mean gradient over its micro-batches and replicas."""
        own, size = self._own or self._take(callers), len(batches) // self._settings.iterations
        for mine, theirs in zip(own.optimizer.param_groups, callers.optimizer.param_groups):
            mine.update({key: value for key, value in theirs.items() if key != "params"})
        results: list[Sequence[Tensor]] = []
        for start in range(0, len(batches), size):
            self._prepared.copy_from(own.tensors)
            own.optimizer.zero_grad(set_to_none=True)
            for index, batch in enumerate(batches[start : start + size]):
                results.append(self._differentiate(own, batch, arithmetic, size, index % self._settings.replicas))
            for name, value in self._prepared.changes_from(own.tensors).items():
                own.tensors[name].data.copy_(value)
            update(own, self._settings.options.max_grad_norm)
        self._own = own
        return results

    def _take(self, callers: Training) -> Training:
        adopt_checkpoint(callers)
        held = {id(each) for group in callers.optimizer.param_groups for each in group["params"]}
        names = {piece.name for piece in self._prepared.pieces}
        taken = {name: each for name, each in callers.tensors.items() if name in names or id(each) in held}
        copies = {id(each): each.detach().to("cpu", copy=True) for each in taken.values()}
        return callers.over({name: copies[id(each)] for name, each in taken.items()})

    def _differentiate(
        self, own: Training, batch: list[Tensor], arithmetic: IpuArithmetic, count: int, replica: int
    ) -> list[Tensor]:
        """Add a micro-batch's share to the gradients."""
        pieces = self._prepared.pieces
        # Each replica has its own buffers, and the host sees the first's.
        kept = [(each, each.clone()) for each, *_ in pieces if replica and not isinstance(each, torch.nn.Parameter)]
        for buffer, value in self._constants:  # What is compiled in is the same for each micro-batch.
            buffer.data = value.clone()
        with torch.enable_grad(), arithmetic:
            outputs = self._prepared.compute(batch)
            eager_backward(outputs[own.loss])
        for buffer, value in kept:
            buffer.data = value
        for tensor, name, rows, _ in pieces:
            if tensor.grad is not None:
                whole, gradient, tensor.grad = own.tensors[name], tensor.grad.to_dense(), None
                whole.grad = torch.zeros_like(whole) if whole.grad is None else whole.grad
                whole.grad[rows] += gradient.to(whole) / count
        return [output.detach() for output in outputs]


def _product_in_parts(left: Tensor, right: Tensor, mode: str, factor: int) -> Tensor:
    if mode == "OutputChannels":
        return torch.cat([left @ part for part in right.chunk(factor, -1)], -1)
    products = [a @ b for a, b in zip(left.chunk(factor, -1), right.chunk(factor))]
    return sum(products[1:], products[0])
