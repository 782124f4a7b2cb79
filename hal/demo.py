"""Small built-in models that need no download."""

from __future__ import annotations

import torch
from torch import Tensor, nn

__all__ = ["transformer"]

_VOCABULARY, _LENGTH, _WIDTH = 1000, 64, 64


class Transformer(nn.Module):
    """A four-layer text classifier with random weights."""

    def __init__(self) -> None:
        super().__init__()
        self.tokens = nn.Embedding(_VOCABULARY, _WIDTH)
        self.positions = nn.Embedding(_LENGTH, _WIDTH)
        self.layers = nn.ModuleList(
            nn.TransformerEncoderLayer(_WIDTH, 4, 2 * _WIDTH, activation="gelu", batch_first=True) for _ in range(4)
        )
        self.classifier = nn.Linear(_WIDTH, 3)

    def forward(self, input_ids: Tensor, labels: Tensor | None = None) -> Tensor:
        """Logits for each row of token ids; or, with labels, the loss."""
        hidden = self.tokens(input_ids) + self.positions(torch.arange(input_ids.shape[1], device=input_ids.device))
        for layer in self.layers:
            hidden = layer(hidden)
        logits: Tensor = self.classifier(hidden.mean(dim=1))
        return logits if labels is None else nn.functional.cross_entropy(logits, labels)


def transformer() -> tuple[nn.Module, tuple[Tensor]]:
    """The model and its example inputs: the same on every call."""
    with torch.random.fork_rng(devices=[]):
        torch.default_generator.manual_seed(0)
        return Transformer().eval(), (torch.randint(_VOCABULARY, (2, 16)),)
