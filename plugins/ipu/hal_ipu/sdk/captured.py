"""The module that PopTorch captures."""

from __future__ import annotations

from typing import Any, Sequence

import torch
from torch import Tensor, nn

from hal.plugin import Request
from hal_ipu.rehearsing.rehearsal import capturing, on_the_host
from hal_ipu.running.prepared import Prepared
from hal_ipu.sdk.caches import DeviceCache


class Captured(nn.Module):
    """Marks the loss of a training step. In generation, reads the KV cache from buffers and updates them."""

    def __init__(self, poptorch: Any, request: Request, prepared: Prepared) -> None:
        super().__init__()
        inputs = on_the_host(request.inputs or (), request.config.precision)
        carried = request.carried if request.generates else ()
        self.kept = [(place, result) for place, result in carried if inputs[place].is_floating_point()]
        """The carried inputs that stay on the device, each with its result. PopTorch has no variables of integers."""
        self.module = prepared.module
        self.cache = DeviceCache([inputs[place] for place, _ in self.kept])
        self._poptorch, self._prepared = poptorch, prepared
        self._loss = request.training.loss if request.training else None

    def streamed(self, inputs: Sequence[Any]) -> list[Any]:
        """The inputs of a call that `forward` takes."""
        return [each for place, each in enumerate(inputs) if place not in dict(self.kept)]

    def forward(self, *streamed: Tensor) -> tuple[Tensor, ...]:
        """The results that do not stay on the device."""
        inputs, buffers, plan = list(streamed), list(self.cache.buffers()), self._prepared.plan
        for (place, _), buffer in zip(self.kept, buffers):
            inputs.insert(place, buffer)
        with capturing(), torch.set_grad_enabled(self._loss is not None):
            results = list(self._prepared.compute(inputs))
        if plan.own_blocks:  # Leaving a `with Block` leaves no block at all.
            self._poptorch.Block.start(*plan.own_blocks[-1])
        if self._loss is not None:
            results[self._loss] = self._poptorch.identity_loss(results[self._loss], reduction="sum")
        for (place, result), buffer in zip(self.kept, buffers):
            # A buffer is written on the IPU that it lies on, which is the one that reads it first.
            moment = self._prepared.rehearsal.first_uses_of_inputs[place]
            self._poptorch.Block.start(f"cache {place}", plan.ipu_at(moment) if moment else 0)
            buffer.copy_(results[result])
        return tuple(each for index, each in enumerate(results) if index not in dict(self.kept).values())
