"""Models and helpers for the ipu backend's tests."""

import torch
import transformers
from torch import nn

from hal_ipu import IpuOptions
from hal_ipu.config.settings import settings_for
from hal_ipu.planning.plan import make_plan


class Block(nn.Module):
    def __init__(self, width=8):
        super().__init__()
        self.up, self.down = nn.Linear(width, 2 * width), nn.Linear(2 * width, width)

    def forward(self, x):
        return x + self.down(self.up(x).relu())


class LanguageModel(nn.Module):
    """An architecture that no table lists."""

    def __init__(self, layers=4, tied=True, vocabulary=12):
        super().__init__()
        self.table = nn.Embedding(vocabulary, 8, padding_idx=7)
        self.tower = nn.ModuleList(Block() for _ in range(layers))
        self.spare = nn.Linear(8, 8)
        self.out = nn.Linear(8, vocabulary)
        if tied:
            self.out.weight = self.table.weight
        self.eval()

    def forward(self, ids, labels=None):
        hidden = self.table(ids)
        for block in self.tower:
            hidden = block(hidden)
        logits = self.out(hidden)
        return (
            logits if labels is None else (logits, nn.functional.cross_entropy(logits.flatten(0, 1), labels.flatten()))
        )


def tokens(batch):
    return torch.randint(12, (batch, 5))


def chain(layers):
    return nn.Sequential(*(nn.Linear(4, 4) for _ in range(layers))).eval()


def weightless(architecture, **settings):
    """A transformers model on the meta device."""
    kind = getattr(transformers, architecture)
    try:
        with torch.device("meta"):
            return kind(kind.config_class(**settings))
    except NotImplementedError:  # torch 2.0.1 has no meta kernel for weight norm.
        return kind(kind.config_class(**settings)).to("meta")


def plan_for(model, **options):
    return make_plan(model, settings_for(IpuOptions(**options), training=False), None, None)


def train_in_eager(model, optimizer, inputs, updates, per_update):
    """Returns each micro-batch's loss."""
    batches, losses = list(zip(*(tensor.chunk(updates * per_update) for tensor in inputs))), []
    for update in range(updates):
        optimizer.zero_grad()
        for batch in batches[update * per_update : (update + 1) * per_update]:
            losses.append(model(*batch)[1])
            (losses[-1] / per_update).backward()
        optimizer.step()
    return torch.stack(losses).detach()
