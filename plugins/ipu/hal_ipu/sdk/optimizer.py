"""The caller's optimizer as a PopTorch optimizer. Only PopTorch's keep their state while detached, or return it."""

from __future__ import annotations

import inspect
import math
from collections import defaultdict
from typing import Any, Iterator

import torch
from torch import Tensor, nn

from hal.plugin import Training
from hal_ipu.running.prepared import Piece, Prepared
from hal_ipu.running.updates import adopt_checkpoint, by_weight, clipping_of, from_popart, write_popart

_KINDS = ("LAMB", "SGD", "AdamW", "Adam", "RMSprop")
_SETTINGS = ("lr", "momentum", "dampening", "weight_decay", "nesterov", "betas", "eps", "alpha", "centered")
_SWITCHES = ("nesterov", "centered")


class DeviceOptimizer:
    """`twin` holds the tensors that PopTorch sees, which `module` names."""

    def __init__(self, poptorch: Any, training: Training, prepared: Prepared, module: nn.Module) -> None:
        callers: Any = training.optimizer
        self._names = {id(tensor): name for name, tensor in module.named_parameters()}
        self._pieces: dict[int, list[Piece]] = defaultdict(list)
        for piece in prepared.pieces:
            self._pieces[id(training.tensors[piece.name])].append(piece)
        groups = [
            {
                **_settings(group),
                "params": [piece.tensor for each in group["params"] for piece in self._pieces[id(each)]],
            }
            for group in callers.param_groups
        ]
        classes = [cls.__name__ for cls in type(callers).__mro__]
        kind = getattr(poptorch.optim, next(name for name in _KINDS if name in classes))
        # Whatever is passed here stays variable, so that a scheduler can change it.
        passed = {key: value for key, value in _settings(callers.defaults).items() if key in _SETTINGS}
        if not any(group.get("momentum") for group in groups):  # A variable one would cost a tensor for each weight.
            passed = {key: value for key, value in passed.items() if key not in ("momentum", "nesterov")}
        own = [name for name in inspect.signature(kind).parameters if name not in callers.defaults]
        passed.update({name: vars(callers)[name] for name in [*own, "loss_scaling"] if name in vars(callers)})
        limit = clipping_of(callers, prepared.plan.settings.options.max_grad_norm)
        passed.update({"max_grad_norm": limit} if limit < math.inf else {})
        passed.update({key: groups[0][key] for key in ("velocity_scaling", "max_weight_norm") if key in groups[0]})
        self.twin = kind(groups, **passed)

    def follow(self, training: Training, executor: Any) -> None:
        """Pass on what the caller, or a scheduler, has changed in the settings."""
        scaling = getattr(training.optimizer, "loss_scaling", self.twin.loss_scaling)
        changed, self.twin.loss_scaling = scaling != self.twin.loss_scaling, scaling
        for mine, theirs in zip(self.twin.param_groups, training.optimizer.param_groups):
            settings = {key: value for key, value in _settings(theirs).items() if mine.get(key) != value}
            mine.update(settings)
            changed = changed or bool(settings)
        if changed:
            executor.setOptimizer(self.twin)

    def upload(self, training: Training, executor: Any) -> None:
        """Write the caller's state to the device. The old settings go with it, so `follow` must come after."""
        adopt_checkpoint(training)
        saved = self.twin.state_dict()
        for own, parameter, piece, group in self._each(training, saved):
            state = training.optimizer.state.get(parameter, {})
            part = {key: value[piece.rows] if _has_rows(value) else value for key, value in state.items()}
            write_popart(own, part, piece.tensor.data, group, self.twin)
        self.twin.load_state_dict({**torch.optim.Optimizer.state_dict(self.twin), **saved})
        executor.setOptimizer(self.twin)

    def download(self, training: Training) -> dict[str, dict[str, Any]]:
        """The device's state in torch's form, by parameter."""
        parts = defaultdict(list)
        for own, _, piece, group in self._each(training, self.twin.state_dict()):
            parts[piece.name].append(from_popart(own, piece.tensor.data, group, self.twin))
        return {
            name: {
                key: torch.cat([each[key] for each in states]) if _has_rows(value) else value
                for key, value in states[0].items()
            }
            for name, states in parts.items()
        }

    def _each(self, training: Training, saved: Any) -> Iterator[tuple[dict[str, Tensor], Tensor, Piece, Any]]:
        """For each piece with state: its state by role, the caller's parameter, the piece and its group."""
        state = by_weight(saved["ipu_state"])
        for theirs, mine in zip(training.optimizer.param_groups, self.twin.param_groups):
            for parameter in theirs["params"]:
                for piece in self._pieces[id(parameter)]:
                    if own := state.get(self._names[id(piece.tensor)]):
                        yield own, parameter, piece, mine


def _settings(group: dict[str, Any]) -> dict[str, Any]:
    """As plain numbers, and with `betas` as the tuple that PopTorch insists on."""
    known = {key: group[key] for key in (*_SETTINGS, "velocity_scaling", "max_weight_norm") if key in group}
    return {
        key: tuple(map(float, value)) if key == "betas" else value if key in _SWITCHES else float(value)
        for key, value in known.items()
    }


def _has_rows(value: Any) -> bool:
    return isinstance(value, Tensor) and value.dim() > 0
