"""What generation needs from a library of language models, and the terms that the two share."""

from __future__ import annotations

from typing import Any, Callable, Dict, Mapping, NamedTuple, Protocol, Sequence, Tuple

from torch import Tensor

from hal.compiler.job import JobRefused
from hal.errors import OR_FALL_BACK

ENCODE, PROJECT, STEP, DECODE = "encode", "project", "step", "decode"
"""The names of the entries, as artifacts store them. A prefill is a call of `STEP` or `DECODE` with many tokens."""
LAST_POSITION = "last_position"
"""For a model whose rotary frequencies depend on it: the highest position in the forward that a token belongs to."""

Layers = Dict[Any, Tuple[Tensor, ...]]
"""Tensors of [batch, heads, tokens, width]: keys and values by the number of their layer, and any others by name."""
States = Dict[str, Tensor]
"""What recurrent and convolutional layers keep, as [batch, ...], by name. Each token changes all of it."""
Tokens = Mapping[str, Tensor]
"""What the decoder takes for each token, as [batch, tokens, ...]: `input_ids`, `position_ids` and the like."""
Memory = Mapping[str, Any]
"""The encoder's "states", perhaps their "mask", and the "cache" of keys and values that cross-attention makes of them.

It is empty for a model that has no encoder.
"""


class Past(NamedTuple):
    """What a model keeps of earlier tokens."""

    layers: Layers
    states: States


class StepCache(NamedTuple):
    """A cache of fixed size, as one step takes it. A token goes to its position, modulo the size of the layer."""

    past: Past
    windows: Mapping[int, int]
    """By layer, its sliding window. Such a layer may be shorter than the mask: it is a ring buffer."""
    slots: Tensor | None = None
    """For each row of the batch, its row of the cache. Without them, the cache has the batch's rows."""
    right_aligned: bool = False
    """Whether the model must see a copy of the cache that ends with its last token."""


class Library(Protocol):
    """Runs the library's models. The first three functions are traced, and the others run in eager."""

    def encode(self, model: Any, **inputs: Any) -> dict[str, Any]:
        """The encoder's results."""

    def project(self, model: Any, states: Tensor) -> Layers:
        """Cross-attention's keys and values for the encoder's states."""

    def decode(
        self,
        model: Any,
        tokens: Tokens,
        mask: Tensor,
        start: Tensor,
        last: Tensor,
        cache: StepCache,
        memory: Memory,
        outputs: Sequence[str],
    ) -> tuple[dict[str, Any], Past]:
        """Write the tokens into the cache from position `start` on. Gives the outputs, and the new cache.

        `start` is one number, or one for each row; they differ only in a step of one token.
        The "logits" are those of the token at index `last`. The mask is as long as the cache's capacity.
        `outputs` names further outputs to give, such as "output_attentions".
        """

    def plain_forward(
        self, model: Any, tokens: Tokens, mask: Tensor, memory: Memory, wanted: Tensor
    ) -> tuple[Tensor, Layers, Layers]:
        """One ordinary forward: the logits at the `wanted` positions, and the self- and cross-attention caches."""

    def first_forward(self, model: Any, tokens: Tokens, memory: Memory) -> tuple[Tensor, Past, dict[int, int]]:
        """For one token: its logits, the cache that the model makes by itself, and that cache's sliding windows.

        It raises if hal cannot carry that cache.
        """

    def max_positions(self, model: Any) -> int | None:
        """How many tokens the decoder was made for, if that is known."""

    def has_fused_attention(self, model: Any) -> bool:
        """Whether the decoder passes its KV cache to `scaled_dot_product_attention`."""


def unsupported_cache_error(problem: str, notes: tuple[str, ...] = ()) -> JobRefused:
    """The error for a model whose generation hal cannot compile as steps."""
    return JobRefused(
        f"hal cannot carry this model's cache: {problem}",
        code="unsupported-cache",
        notes=notes,
        help=f"use .original.generate(); {OR_FALL_BACK}",
    )


def is_position(name: str) -> bool:
    """Whether this input of `Tokens` counts up from one token to the next."""
    return "position" in name


def map_layers(layers: Layers, change: Callable[[Tensor], Any]) -> Layers:
    """Apply `change` to each layer's keys and then its values, which is the order of a flat call."""
    return {number: tuple(map(change, tensors)) for number, tensors in layers.items()}


def map_past(past: Past, change: Callable[[Tensor], Any]) -> Past:
    """Apply `change` to each tensor, in the order of a flat call."""
    return Past(map_layers(past.layers, change), {name: change(state) for name, state in past.states.items()})


def map_memory(memory: Memory, change: Callable[[Tensor], Any]) -> dict[str, Any]:
    """Apply `change` to each tensor, in the order of a flat call."""
    return {name: map_layers(value, change) if name == "cache" else change(value) for name, value in memory.items()}


def tensors_of(layers: Layers) -> list[Tensor]:
    """The keys and values, in the order of a flat call."""
    return [tensor for pair in layers.values() for tensor in pair]


def shape_of(tokens: Tokens) -> tuple[int, int]:
    """The batch size, and the number of tokens in each row."""
    first = next(iter(tokens.values()))
    return first.shape[0], first.shape[1]
