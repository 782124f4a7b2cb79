"""Where optimum-graphcore places an architecture in a way that its structure cannot show."""

from __future__ import annotations

import re
from typing import Mapping, NamedTuple

from torch import nn


class Hint(NamedTuple):
    """Patterns match the end of a module's name."""

    layers: tuple[str, ...] = ()
    """What counts as layers, in order. A list of modules stands for its members."""
    places: Mapping[str, str] = {}
    """For other modules: "first" or "last" IPU, with the "previous" layer, or with the "next"."""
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
    "BertFor.*": Hint(places={"pooler": "previous"}),
    "BartFor.*": Hint(places={"classification_head": "previous"}),
    "ViT(Model|For.*)": Hint(places={"layernorm": "last"}),
    "GPT2.*": Hint(any_factor=True),
}


def hint_for(model: nn.Module) -> Hint:
    """The hint for this architecture; an empty one for most."""
    classes = [cls.__name__ for cls in type(model).__mro__]
    return next((hint for key, hint in _HINTS.items() if any(re.fullmatch(key, name) for name in classes)), Hint())


def ends_with(name: str, pattern: str) -> bool:
    """Whether a dotted name ends with these parts."""
    return f".{name}".endswith(f".{pattern}")
