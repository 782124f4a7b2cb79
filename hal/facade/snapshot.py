"""The caller's model as hal last read it."""

from __future__ import annotations

from typing import Any, Collection

import torch
from torch import nn

from hal.contract.records import Training
from hal.errors import ModelLoadError
from hal.model.changes import Watch, blueprint
from hal.model.flat import in_precision
from hal.model.shadow import in_eval, shadow


class Snapshot:
    """Shadows of the model, and the means to notice that it has changed since. `state` may change freely."""

    def __init__(
        self, model: nn.Module, precision: torch.dtype | None, state: Collection[str], training: Training | None
    ) -> None:
        self.watch = Watch(model, state, training is not None)
        self.blueprint = blueprint(model, state, training is not None)
        self.buffers = set(dict(model.named_buffers(remove_duplicate=False)))
        self.training = training
        self.reference = in_eval(model) if training is None else shadow(model)
        self.shared: dict[Any, Any] = {}
        self._converted = self.reference if precision is None else converted(self.reference, precision)

    def for_backend(self) -> nn.Module:
        """A new shadow in the config's precision."""
        return shadow(self._converted)


def converted(model: nn.Module, precision: torch.dtype) -> nn.Module:
    """A shadow with its floating-point tensors in `precision`."""
    return shadow(model, lambda tensor: in_precision(tensor.detach(), precision))


def unwrapped(model: object) -> nn.Module:
    """The Python module to compile, or a `ModelLoadError` that says why there is none."""
    if not isinstance(model, nn.Module):
        is_class = isinstance(model, type) and issubclass(model, nn.Module)
        raise ModelLoadError(
            f"the model must be a torch.nn.Module, not {'its class' if is_class else type(model).__name__}",
            help="pass an instance; wrap a function in a module, or call .module() on an exported program",
            stage="load",
        )
    inner = model._modules.get("_orig_mod")  # torch.compile's wrapper
    model = model if inner is None else inner
    for name, module in model.named_modules():
        if isinstance(module, torch.jit.ScriptModule):
            problem, remedy = "is TorchScript", "pass the Python module that it was made from"
        elif any(map(nn.parameter.is_lazy, [*module.parameters(False), *module.buffers(False)])):
            problem, remedy = (
                "has lazy parameters with no shape yet",
                "call the model once before compiling it",
            )
        else:
            continue
        raise ModelLoadError(f"{name or 'the model'} {problem}", help=remedy, stage="load")
    return model
