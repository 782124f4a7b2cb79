"""The outputs of a step's runs, as those of one forward."""

from __future__ import annotations

from typing import Any, Mapping, Sequence

import torch
from torch import Tensor

from hal.frontend.tensors import padded


def without_padding(outputs: Mapping[str, Any], rows: int, tokens: int, length: int, memory: int) -> dict[str, Any]:
    """Cut a run's outputs to their real sizes: the logits, and any hidden states and attentions of each layer."""

    def cut(name: str, tensor: Tensor) -> Tensor:
        if not name.endswith("attentions"):
            return tensor[:rows, :tokens]
        return tensor[:rows, :, :tokens, : memory if name.startswith("cross") else length]

    return {
        name: value[:rows] if name == "logits" else tuple(each if each is None else cut(name, each) for each in value)
        for name, value in outputs.items()
    }


def joined(parts: Sequence[Mapping[str, Any]]) -> dict[str, Any]:
    """The outputs of several runs, joined along the tokens. Only the later runs have logits."""

    def join(name: str, tensors: Sequence[Tensor]) -> Tensor | None:
        if tensors[0] is None or not name.endswith("attentions"):
            return None if tensors[0] is None else torch.cat(list(tensors), 1)
        return torch.cat([padded(each, (*each.shape[:3], tensors[-1].shape[3])) for each in tensors], 2)

    if len(parts) == 1:
        return dict(parts[0])
    others = {name: zip(*(part[name] for part in parts)) for name in parts[-1] if name != "logits"}
    logits = join("logits", [part["logits"] for part in parts if "logits" in part])
    return {"logits": logits, **{name: tuple(join(name, each) for each in layers) for name, layers in others.items()}}
