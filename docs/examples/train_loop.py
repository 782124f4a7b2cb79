"""A plain training loop with validation. It is stopped half way and resumed, and ends as one that was not."""

import tempfile
from pathlib import Path

import torch
from torch import nn

import hal


class Classifier(nn.Module):
    def __init__(self):
        super().__init__()
        self.layers = nn.Sequential(nn.Linear(16, 64), nn.ReLU(), nn.Dropout(0.1), nn.Linear(64, 2))

    def forward(self, x, labels):
        logits = self.layers(x)
        return nn.functional.cross_entropy(logits, labels), logits


def batch():
    x = torch.randn(64, 16)
    return x, (x[:, 0] > x[:, 1]).long()


def train(steps, checkpoint):
    """Take so many steps, from the checkpoint if there is one."""
    torch.manual_seed(0)
    model = Classifier()
    optimizer = torch.optim.AdamW(model.parameters(), lr=0.01)
    scheduler = torch.optim.lr_scheduler.CosineAnnealingLR(optimizer, 100)
    step = hal.compile(model, training=True, optimizer=optimizer)
    parts = {"model": model, "optimizer": optimizer, "scheduler": scheduler}

    if checkpoint.exists():
        saved = torch.load(checkpoint)
        for name, part in parts.items():
            part.load_state_dict(saved[name])
        torch.set_rng_state(saved["random"])

    for _ in range(steps):
        step(*batch())  # The forward, the backward and the update.
        scheduler.step()
    torch.save(
        {"random": torch.get_rng_state(), **{name: part.state_dict() for name, part in parts.items()}}, checkpoint
    )

    x, labels = batch()
    loss, logits = step.eval()(x, labels)
    accuracy = (logits.argmax(1) == labels).float().mean()
    print(f"after {scheduler.last_epoch} steps: loss {loss:.3f}, accuracy {accuracy:.0%}")
    assert accuracy > 0.9
    return model.state_dict()


with tempfile.TemporaryDirectory() as folder:
    whole = train(100, Path(folder, "whole.pt"))
    train(50, Path(folder, "halves.pt"))
    torch.testing.assert_close(train(50, Path(folder, "halves.pt")), whole, rtol=0, atol=0)
