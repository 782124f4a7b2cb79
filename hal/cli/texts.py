"""Texts as an artifact's inputs, by its own tokenizer."""

from __future__ import annotations

from typing import Any, Mapping, Sequence

from torch import nn

from hal.errors import InputError
from hal.frontend.saved import SavedModel
from hal.integrations.transformers.processors import tokenized


def with_texts(model: nn.Module, texts: Sequence[str], named: Mapping[str, Any]) -> dict[str, Any]:
    """The named inputs, and those that the texts give: padded to the artifact's length, if it takes only one."""
    if not isinstance(model, SavedModel) or not hasattr(model, "tokenizer"):
        help = "pass tensors with --input; or compile it from hf:ID, which saves the model's tokenizer too"
        raise InputError("the artifact takes no text, as it has no tokenizer", help=help, stage="inputs")
    manifest = model.artifact.manifest
    forms = [
        dict(
            zip((name for name, node in record.signature["arguments"] if node == "tensor"), record.signature["tensors"])
        )
        for record in manifest.variants
    ]
    lengths = [form["input_ids"][1][-1] for form in forms if "input_ids" in form]
    if not lengths:
        message = "the artifact takes no text, as its model takes no input_ids"
        raise InputError(message, help="pass tensors with --input", stage="inputs")
    varies = manifest.config.get("buckets") or any(plan.sizes for plan in manifest.ladders)
    tokens = tokenized(model.tokenizer, texts, None if varies else max(lengths))
    inputs = {**{name: tensor for name, tensor in tokens.items() if any(name in form for form in forms)}, **named}
    missing = min((form.keys() - inputs.keys() for form in forms), key=len)
    if missing:
        help = f"add --input {min(missing)}=FILE, or a spec"
        raise InputError(f"the model also needs {', '.join(sorted(missing))}", help=help, stage="inputs")
    return inputs
