"""Finding the transformers model that generates, which may be inside one of peft's wrappers."""

from __future__ import annotations

from typing import Any

from torch import nn

from hal.frontend.entries import original_of


def generates(model: Any) -> bool:
    """Whether the model, or the one that it wraps, has transformers' generation loop."""
    inner = unwrapped(model)
    return _has_loop(inner) and bool(inner.can_generate())


def unwrapped(model: nn.Module) -> Any:
    """The model whose `generate` a peft model calls; or else the model itself."""
    return path_to_generator(original_of(model))[-1]


def path_to_generator(model: nn.Module) -> list[nn.Module]:
    """The model, and each wrapper inside it, down to `unwrapped(model)`."""
    path = [model]
    while not _has_loop(path[-1]) and any(cls.__module__.startswith("peft.") for cls in type(path[-1]).__mro__):
        children = dict(path[-1].named_children())
        inner = children.get("base_model", children.get("model"))
        if inner is None:
            break
        path.append(inner)
    return path if _has_loop(path[-1]) else [model]


def prompt_learning_code(model: Any) -> list[str]:
    """The method that peft puts into the loop to add a learnt prompt, if it does."""
    config = getattr(model, "active_peft_config", None) if unwrapped(model) is not model else None
    return ["prepare_inputs_for_generation"] if getattr(config, "is_prompt_learning", False) else []


def _has_loop(model: Any) -> bool:
    names = ((cls.__module__.partition(".")[0], cls.__name__) for cls in type(model).__mro__)
    return ("transformers", "GenerationMixin") in names
