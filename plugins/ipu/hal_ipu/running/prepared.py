"""The request's model, rebuilt as the plan and the SDK's rules say. The emulator and PopTorch both run this."""

from __future__ import annotations

from typing import Any, Mapping, NamedTuple, Sequence

import torch
from torch import Tensor, nn

from hal.plugin import Request, Training
from hal_ipu.config.settings import settings_of
from hal_ipu.planning.planner import make_plan
from hal_ipu.rehearsing.arithmetic import out_of_range
from hal_ipu.rehearsing.rehearsal import changing_integers, constants_of, on_the_host, rehearse, tensors_of
from hal_ipu.rehearsing.rewriting import Rewriting
from hal_ipu.running import integers
from hal_ipu.running.parts import Product, apply_cuts


class Piece(NamedTuple):
    """A variable on the device: all, or some rows, of the model's tensor `name`; or its integers, as floats."""

    tensor: Tensor
    name: str
    rows: Any = ...
    holds_integers: bool = False

    def part_of(self, whole: Tensor) -> Tensor:
        """The variable's value, given the value of the model's tensor."""
        return integers.to_floats(whole.data) if self.holds_integers else whole.data[self.rows]


class Prepared:
    """Changes the request's own model in place."""

    def __init__(self, request: Request, product: Product) -> None:
        settings, model = settings_of(request), request.model
        self.rehearsal = rehearsal = rehearse(request, settings)
        self.plan = make_plan(model, settings, request.training, rehearsal)
        self.model, self.module = model, request.module
        self._precision, self._input_names = request.config.precision, request.input_names
        self._dtypes = request.result_dtypes
        self._constants = {name: tensor.clone() for name, tensor in constants_of(model, rehearsal).items()}
        for name in rehearsal.temporaries:  # PopTorch lets no buffer be replaced.
            owner, key = _owner(model, name)
            vars(owner)[key] = owner._buffers.pop(key)
        tensors = tensors_of(model)
        if request.training is not None:
            _freeze_the_rest(tensors, request.training)
        for tensor in tensors.values():  # PopTorch reads each from its address, as if it had no strides.
            tensor.data = tensor.data.contiguous()
        held = integers.hold_as_floats(model, changing_integers(model, rehearsal))
        parts = apply_cuts(model, self.plan.cuts, product)
        self.pieces = [Piece(floats, name, holds_integers=True) for name, floats in held]
        for name, tensor in ((name, tensor) for name, tensor in tensors.items() if tensor.is_floating_point()):
            self.pieces += [Piece(part, name, rows) for part, rows in parts.get(id(tensor), [(tensor, ...)])]
        self._unshare_buffers()

    def compute(self, inputs: Sequence[Tensor]) -> tuple[Tensor, ...]:
        """One micro-batch."""
        with Rewriting(self.rehearsal.rewrites.masks):
            return tuple(self.module.compute(inputs))  # type: ignore[operator]

    def has_constants_of(self, model: nn.Module) -> bool:
        """Whether a newer copy of the model has the values that were compiled in."""
        tensors = tensors_of(model)
        return all(tensors[name].equal(constant) for name, constant in self._constants.items())

    def point_at(self, model: nn.Module) -> None:
        """Use the memory of a newer copy of the model."""
        tensors = tensors_of(model, remove_duplicate=False)
        for piece in self.pieces:
            piece.tensor.data = piece.part_of(tensors[piece.name]).contiguous()

    def make_private(self) -> None:
        """Share no memory with the caller's model."""
        for piece in self.pieces:
            piece.tensor.data = piece.tensor.data.clone()

    def copy_from(self, tensors: Mapping[str, Tensor], keeps_precision: bool = False) -> None:
        """Take private copies of these tensors, in this model's precision; but perhaps not of its own, rounded."""
        for piece in self.pieces:
            value = piece.part_of(tensors[piece.name])
            if keeps_precision and piece.tensor.data.to(value).equal(value):
                continue
            piece.tensor.data = value.to("cpu", piece.tensor.dtype, copy=True, memory_format=torch.contiguous_format)

    def changes_from(self, tensors: Mapping[str, Tensor]) -> dict[str, Tensor]:
        """Whole values of those that differ from `tensors`. The others are not rounded to the device's precision."""
        changed: dict[str, Tensor] = {}
        for piece in self.pieces:
            value, whole = piece.tensor.data, tensors[piece.name]
            if value.equal(piece.part_of(whole).to(value)):
                continue
            if piece.holds_integers:
                changed[piece.name] = integers.from_floats(value, whole.dtype)
            elif piece.rows is ...:
                changed[piece.name] = value
            else:
                changed[piece.name] = changed.get(piece.name, whole.detach().clone())
                changed[piece.name][piece.rows] = value
        return changed

    def sent(self, inputs: Sequence[Tensor], names: Sequence[str] | None = None) -> list[Tensor]:
        """Inputs as the device takes them; or raise, for one that narrowing would change."""
        for name, tensor in zip(names or self._input_names, inputs):
            for error in out_of_range(f"the input {name}", tensor):
                raise error
        return on_the_host(inputs, self._precision)

    def received(self, results: Sequence[Tensor]) -> list[Tensor]:
        """Results in the model's own dtypes, in memory of their own."""
        return [result.detach().to(dtype, copy=True) for result, dtype in zip(results, self._dtypes)]

    def _unshare_buffers(self) -> None:
        """PopTorch fails on a buffer that has two names in the state dict, and moves only one of two that are not."""
        pieces, seen = {id(piece.tensor): piece for piece in self.pieces}, set()
        for module in self.model.modules():
            module._non_persistent_buffers_set.update(module._buffers)
            for key, buffer in module._buffers.items():
                if buffer is not None and id(buffer) in seen:
                    module._buffers[key] = own = buffer.detach()
                    self.pieces += [pieces[id(buffer)]._replace(tensor=own)] if id(buffer) in pieces else []
                seen.add(id(buffer))


def _freeze_the_rest(tensors: Mapping[str, Tensor], training: Training) -> None:
    """PopTorch trains every parameter that requires a gradient, also one that the optimizer does not hold."""
    held = {id(parameter) for group in training.optimizer.param_groups for parameter in group["params"]}
    for name, tensor in tensors.items():
        tensor.requires_grad_(tensor.requires_grad and id(training.tensors[name]) in held)


def _owner(model: nn.Module, name: str) -> tuple[nn.Module, str]:
    path, _, key = name.rpartition(".")
    return model.get_submodule(path), key
