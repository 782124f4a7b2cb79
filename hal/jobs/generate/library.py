"""What generation needs from a library of language models, and the terms that the two share."""

from __future__ import annotations

from typing import Any, Callable, Dict, Mapping, Protocol, Sequence, Tuple

from torch import Tensor

from hal.compiler.job import JobRefused
from hal.errors import OR_FALL_BACK

ENCODE, PROJECT, DECODE = "encode", "project", "decode"
"""The names of the entries, as artifacts store them. A prefill is a call of `DECODE` with many tokens."""

Layers = Dict[int, Tuple[Tensor, Tensor]]
"""Keys and values as [batch, heads, tokens, width], by the number of their layer."""
Tokens = Mapping[str, Tensor]
"""What the decoder takes for each token, as [batch, tokens, ...]: `input_ids`, `position_ids` and the like."""
Memory = Mapping[str, Any]
"""The encoder's "states", perhaps their "mask", and the "cache" of keys and values that cross-attention makes of them.

It is empty for a model that has no encoder.
"""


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
        cache: Layers,
        memory: Memory,
        outputs: Sequence[str],
    ) -> tuple[dict[str, Any], Layers]:
        """Write the tokens into the KV cache from position `start` on. Gives the outputs, and the new cache.

        The "logits" are those of the token at index `last`. The mask is as long as the cache's capacity.
        `outputs` names further outputs to give, such as "output_attentions".
        """

    def plain_forward(
        self, model: Any, tokens: Tokens, mask: Tensor, memory: Memory, wanted: Tensor
    ) -> tuple[Tensor, Layers, Layers]:
        """One ordinary forward: the logits at the `wanted` positions, and the self- and cross-attention caches."""

    def own_layers(self, model: Any, tokens: Tokens, memory: Memory) -> Layers:
        """The cache that the model makes by itself for one token; or raise, if hal cannot carry it."""

    def max_positions(self, model: Any) -> int | None:
        """How many tokens the decoder was made for, if that is known."""


def unsupported_cache_error(problem: str, notes: tuple[str, ...] = ()) -> JobRefused:
    """The error for a model whose generation hal cannot compile as steps."""
    return JobRefused(
        f"hal cannot carry this model's cache: {problem}",
        code="unsupported-cache",
        notes=notes,
        help=f"use .original.generate(); {OR_FALL_BACK}",
    )


def map_layers(layers: Layers, change: Callable[[Tensor], Any]) -> Layers:
    """Apply `change` to each layer's keys and then its values, which is the order of a flat call."""
    return {number: (change(keys), change(values)) for number, (keys, values) in layers.items()}


def tensors_of(layers: Layers) -> list[Tensor]:
    """The keys and values, in the order of a flat call."""
    return [tensor for pair in layers.values() for tensor in pair]


def shape_of(tokens: Tokens) -> tuple[int, int]:
    """The batch size, and the number of tokens in each row."""
    first = next(iter(tokens.values()))
    return first.shape[0], first.shape[1]
