"""The plan on the CPU, under the IPU's visible rules. It says nothing about speed or memory."""

from __future__ import annotations

import warnings
from contextlib import ExitStack
from typing import Sequence

import torch
from torch import Tensor

from hal import HalWarning
from hal.plugin import Executable, Request, Training, eager_errors
from hal_ipu.running.arithmetic import IpuArithmetic
from hal_ipu.running.batches import micro_batches
from hal_ipu.running.prepared import Prepared


class Emulator(Executable):
    """Runs micro-batch by micro-batch."""

    def __init__(self, request: Request) -> None:
        self._prepared = Prepared(request, _product_in_parts)
        self._settings = self._prepared.plan.settings
        self._training = request.training
        self._warned = False
        seed = request.options.seed
        self._random_state = None if seed is None else torch.Generator().manual_seed(seed).get_state()

    def run(self, inputs: Sequence[Tensor]) -> Sequence[Tensor]:
        prepared, arithmetic = self._prepared, IpuArithmetic()
        prepared.check(inputs)
        batches = micro_batches([tensor.cpu() for tensor in inputs], prepared.batching.factor)
        with ExitStack() as stack:
            if self._random_state is not None:  # With a seed, the device has a generator of its own.
                stack.enter_context(torch.random.fork_rng(devices=[]))
                torch.set_rng_state(self._random_state)
                stack.callback(lambda: setattr(self, "_random_state", torch.get_rng_state()))
            stack.enter_context(eager_errors())
            if self._training is None:
                with torch.no_grad(), arithmetic.watching(prepared.model):
                    results = [prepared.module.forward(*batch) for batch in batches]
            else:
                results = self._train(self._training, batches, arithmetic)
        if arithmetic.overflow and not self._warned:
            self._warned = True
            remedy = "rescale the values there, or keep that part of the model in float32"
            warnings.warn(HalWarning(arithmetic.overflow, code="overflow", help=remedy), stacklevel=2)
        return prepared.widened([prepared.batching.join(parts) for parts in zip(*results)])

    def refresh(self, request: Request) -> bool:
        self._prepared.point_at(request.model)
        self._training = request.training
        return True

    def _train(
        self, training: Training, batches: list[list[Tensor]], arithmetic: IpuArithmetic
    ) -> list[Sequence[Tensor]]:
        """Each device iteration is one update, by the mean gradient over its micro-batches and replicas."""
        prepared = self._prepared
        results: list[Sequence[Tensor]] = []
        size = len(batches) // self._settings.iterations
        trained = [piece for piece in prepared.pieces() if piece.tensor.requires_grad]
        buffers = [piece for piece in prepared.pieces() if not isinstance(piece.tensor, torch.nn.Parameter)]
        for start in range(0, len(batches), size):
            prepared.copy_from(training.tensors)
            totals: dict[str, Tensor] = {}
            for index, batch in enumerate(batches[start : start + size]):
                # Each replica has its own buffers, and the host reads back the first's.
                kept = [p.tensor.data.clone() for p in buffers] if index % self._settings.replicas else []
                with torch.enable_grad(), arithmetic.watching(prepared.model):
                    outputs = prepared.module.forward(*batch)
                    outputs[training.loss].backward()
                for piece, data in zip(buffers, kept):
                    piece.tensor.data = data
                for tensor, name, rows in trained:
                    gradient, tensor.grad = tensor.grad, None
                    if gradient is not None:
                        total = totals.setdefault(name, torch.zeros_like(training.tensors[name]))
                        total[rows] += gradient.to_dense().to(total) / size
                results.append([output.detach() for output in outputs])
            for tensor, name, _ in buffers:
                if not torch.equal(tensor, training.tensors[name].to(tensor)):
                    training.tensors[name].data.copy_(tensor)
            _step(training, totals)
        return results


def _step(training: Training, gradients: dict[str, Tensor]) -> None:
    """The caller's own optimizer takes the step, so its state and any scheduler stay right."""
    parameters = {name: tensor for name, tensor in training.tensors.items() if isinstance(tensor, torch.nn.Parameter)}
    earlier = [(parameter, parameter.grad) for parameter in parameters.values()]
    try:
        for parameter, _ in earlier:
            parameter.grad = None
        for name, gradient in gradients.items():
            parameters[name].grad = gradient
        training.optimizer.step()
    finally:
        for parameter, old in earlier:
            parameter.grad = old


def _product_in_parts(left: Tensor, right: Tensor, mode: str, factor: int) -> Tensor:
    if mode == "OutputChannels":
        return torch.cat([left @ part for part in right.chunk(factor, -1)], -1)
    products = [a @ b for a, b in zip(left.chunk(factor, -1), right.chunk(factor))]
    return sum(products[1:], products[0])
