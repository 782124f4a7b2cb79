"""Entries: ways into a model other than its forward. A call names one by a keyword, and is then like any other."""

from __future__ import annotations

from typing import Any, Callable, Mapping, Sequence

from torch import Tensor, nn

from hal._torch.eager import MODULE_TABLES
from hal.frontend.tensors import spec_of
from hal.integrations.transformers import steps

ENTRY = "hal_entry"
"""It comes first among the keywords, and there are no other arguments."""
ENCODE, PROJECT, DECODE = "encode", "project", "decode"
_FUNCTIONS: dict[str, Callable[..., Any]] = {ENCODE: steps.encode, PROJECT: steps.project, DECODE: steps.decode}


class _Entered(nn.Module):
    """It has the model's weights under the same names, so all entries share what a backend makes of them."""

    def __init__(self, model: nn.Module) -> None:
        super().__init__()
        vars(self).update({table: vars(model)[table] for table in MODULE_TABLES}, training=model.training)
        vars(self)["inner"] = model

    def forward(self, **kwargs: Any) -> Any:
        return _FUNCTIONS[kwargs.pop(ENTRY)](self.inner, **kwargs)


def is_saved(model: nn.Module) -> bool:
    """Whether it is a `SavedModel`, for the modules that `saved.py` itself imports."""
    return hasattr(type(model), "saved_defaults")


def entered(model: nn.Module, entry: str | None) -> nn.Module:
    """A module whose forward takes calls of this entry. A saved model's takes them all."""
    takes_it = entry is None or isinstance(model, _Entered) or is_saved(model)
    return model if takes_it else _Entered(model)


def original_of(module: nn.Module) -> nn.Module:
    """The inverse of `entered`."""
    model: nn.Module = vars(module)["inner"] if isinstance(module, _Entered) else module
    return model


def reads_prompts(entry: str | None, tensors: Sequence[Tensor]) -> bool:
    """Whether this call of an entry is for more than one new token. A step's first tensor is its tokens."""
    return entry is not None and (entry != DECODE or tensors[0].shape[1] > 1)


def summary_of_step(arguments: Mapping[str, Any]) -> dict[str, str]:
    """A call of `DECODE` for people, without a line for each layer."""
    layers, memory = list(arguments["cache"].values()), arguments["memory"]
    tensors = {**arguments["tokens"], **({"encoder_states": memory["states"]} if memory else {})}
    tensors.update({"encoder_mask": memory["mask"]} if "mask" in memory else {})
    cache, flags = f"{len(layers)} layers of {spec_of(layers[0][0])}", dict.fromkeys(arguments["outputs"], "True")
    return {**{name: spec_of(tensor) for name, tensor in tensors.items()}, "cache": cache, **flags}
