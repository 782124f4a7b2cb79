"""A config's `inputs` as real arguments."""

from __future__ import annotations

from typing import Any, Mapping, NamedTuple, Sequence

import torch
from torch import Tensor, nn

from hal.config.specs import looks_like_spec, parse_spec
from hal.frontend.calls import Binder
from hal.frontend.library import model_library

_INTEGER_BOUND = 10


class Defaults(NamedTuple):
    """Inputs that came with a model rather than from the user, so their batch may be scaled to fit a device."""

    inputs: Any


def example_arguments(inputs: Any, model: nn.Module, batch_factor: int) -> tuple[list[Any], dict[str, Any]]:
    """Positional and keyword arguments, with a seeded tensor in place of each spec."""
    generator = torch.Generator().manual_seed(0)
    scale = batch_factor if isinstance(inputs, Defaults) else 1
    inputs = inputs.inputs if isinstance(inputs, Defaults) else inputs

    def realize(name: str, value: Any) -> Any:
        if looks_like_spec(value):
            spec = parse_spec(value)
            value = synthetic(name, spec.shape, getattr(torch, spec.dtype), model, generator)
        if scale > 1 and isinstance(value, Tensor) and value.dim() and len(value) % scale:
            value = torch.cat([value] * scale)
        return value

    if isinstance(inputs, Mapping):
        return [], {name: realize(name, value) for name, value in inputs.items()}
    values = inputs if type(inputs) in (tuple, list) else [inputs]
    return [realize(name, value) for name, value in zip(Binder(model).names(len(values)), values)], {}


def synthetic(
    name: str, shape: Sequence[int], dtype: torch.dtype, model: nn.Module, generator: torch.Generator
) -> Tensor:
    """A tensor whose values suit an input of this name: a mask, positions, indices or random floats."""
    name = name.lower()
    if "mask" in name:
        # Padding masks mark what to ignore, and other masks what to keep.
        values = torch.zeros(shape) if "padding" in name else torch.ones(shape)
    elif dtype.is_floating_point or dtype.is_complex:
        values = torch.randn(shape, generator=generator, dtype=dtype if dtype.is_complex else torch.float32)
    elif "position" in name and shape:
        values = torch.arange(shape[-1]).expand(shape).contiguous()
    elif "type_id" in name:
        values = torch.zeros(shape)
    else:
        bound = 2 if dtype == torch.bool else min(index_bound(name, model), torch.iinfo(dtype).max)
        values = torch.randint(bound, shape, generator=generator)
        end = model_library().end_token(name, model)
        if end is not None and end < bound and shape:
            values = with_ends(values, torch.arange(shape[-1]) == shape[-1] - 1, end)
    weight = next(model.parameters(), None)
    return values.to("cpu" if weight is None or weight.is_meta else weight.device, dtype)


def index_bound(name: str, model: nn.Module) -> int:
    """The exclusive bound of an integer input's values. They are most often indices into the model's embeddings."""
    sizes = [m.num_embeddings for m in model.modules() if isinstance(m, (nn.Embedding, nn.EmbeddingBag))]
    if "label" in name or "target" in name:
        return 2
    vocabulary = model_library().vocabulary_size(name, model)
    return vocabulary if vocabulary is not None and vocabulary in sizes else min(sizes, default=_INTEGER_BOUND)


def with_ends(ids: Tensor, places: Tensor, token: int) -> Tensor:
    """`ids` with `token` at these places, and nowhere else."""
    return ids.masked_fill(ids == token, int(token == 0)).masked_fill(places, token)
