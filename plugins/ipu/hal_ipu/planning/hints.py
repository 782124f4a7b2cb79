"""Where optimum-graphcore places an architecture in a way that its structure cannot show."""

from __future__ import annotations

import re
from typing import Mapping, NamedTuple

from torch import nn


class Hint(NamedTuple):
    """Patterns match the end of a module's name, and a * stands for any one part of it."""

    layers: tuple[str, ...] = ()
    """What counts as layers, in order. A list of modules stands for its members."""
    places: Mapping[str, str] = {}
    """Where other modules go: on the "first" or "last" IPU, or with the "previous" or "next" layer."""
    apart: tuple[str, ...] = ()
    """Modules that are placed on their own, and not with their parent."""
    any_factor: bool = False
    """Whether embedding_serialization_factor need not divide the vocabulary, which upstream pads."""


_SPEECH_LAYERS = ("feature_extractor.conv_layers", "encoder.pos_conv_embed", "encoder.layers")

# By the name of the model's class or of one of its bases. The first match counts.
_HINTS = {
    "Wav2Vec2ForPreTraining": Hint((*_SPEECH_LAYERS, "project_hid", "quantizer", "project_q")),
    "(Wav2Vec2|Hubert)ForCTC": Hint((*_SPEECH_LAYERS, "lm_head")),
    "(Wav2Vec2|Hubert)(Model|For.*)": Hint(("encoder.layers",)),
    "Whisper(Model|For.*)": Hint(places={"decoder.embed_tokens": "next", "decoder.embed_positions": "next"}),
    "Bert(Model|ForPreTraining)": Hint(places={"pooler": "first"}),
    "(Bert|Roberta)For.*": Hint(places={"pooler": "previous"}),
    "MPNetModel": Hint(places={"pooler": "first"}),
    "DebertaForMaskedLM": Hint(places={"predictions.transform": "previous"}, apart=("predictions.transform",)),
    "DebertaFor.*": Hint(places={"pooler": "previous"}),
    "ConvNext(V2)?(Model|For.*)": Hint(("stages.*.layers",), {"layernorm": "last"}),
    "Lxmert(Model|For.*)": Hint(("encoder.layer", "encoder.r_layers", "encoder.x_layers")),
    "BartFor.*": Hint(places={"classification_head": "previous"}),
    "ViT(Model|For.*)": Hint(places={"layernorm": "last"}),
    "GPT2.*": Hint(any_factor=True),
}


def hint_for(model: nn.Module) -> Hint:
    """The hint for this architecture, or for the one that the model wraps; an empty one for most."""
    wrapped = [each for each in model.modules() if "PreTrainedModel" in _classes(each)]
    # A wrapper with weights of its own is another architecture.
    classes = _classes(
        wrapped[0] if wrapped and len([*wrapped[0].parameters()]) == len([*model.parameters()]) else model
    )
    return next((hint for key, hint in _HINTS.items() if any(re.fullmatch(key, name) for name in classes)), Hint())


def _classes(module: nn.Module) -> list[str]:
    return [cls.__name__ for cls in type(module).__mro__]


def ends_with(name: str, pattern: str) -> bool:
    """Whether a dotted name ends with these parts."""
    parts, wanted = name.split("."), pattern.split(".")
    return len(parts) >= len(wanted) and all(want in ("*", part) for part, want in zip(parts[-len(wanted) :], wanted))
