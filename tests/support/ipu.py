"""Models and helpers for the ipu backend's tests."""

import copy

import torch
import transformers
from torch import nn

import hal
from hal_ipu import IpuOptions
from hal_ipu.config.settings import settings_for
from hal_ipu.planning.planner import make_plan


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


class Regressor(nn.Module):
    def __init__(self, middle=None):
        super().__init__()
        self.net = nn.Sequential(nn.Linear(4, 4, bias=False), middle or nn.Tanh(), nn.Linear(4, 1))

    def forward(self, x):
        return None, (self.net(x) - 1).square().mean()


def on_ipu(model, inputs=None, options=None, **config):
    return hal.compile(model, backend="ipu", inputs=inputs, options=options, **config)


def check_for_ipu(model, inputs=None, options=None, device="emulator", **config):
    return hal.check(model, backend="ipu", device=device, inputs=inputs, options=options, **config)


def places(machine):
    """The IPUs that the weights of each module came to lie on, in the latest program."""
    found = {}
    for name, ipu in machine.sessions[-1].graph.places.items():
        found.setdefault(name.partition("model.")[2].rpartition(".")[0], set()).add(ipu)
    return {name: ipus.pop() if len(ipus) == 1 else ipus for name, ipus in found.items()}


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


def train_in_eager(model, optimizer, inputs, updates=1, per_update=1, clip=None):
    """Returns each micro-batch's loss."""
    batches, losses = list(zip(*(tensor.chunk(updates * per_update) for tensor in inputs))), []
    for update in range(updates):
        optimizer.zero_grad()
        for batch in batches[update * per_update : (update + 1) * per_update]:
            losses.append(model(*batch)[1])
            (losses[-1] / per_update).backward()
        if clip is not None:
            nn.utils.clip_grad_norm_(model.parameters(), clip)
        optimizer.step()
    return torch.stack(losses).detach()


class Pair:
    """A step on the ipu backend, beside a copy of its model that trains in eager PyTorch."""

    def __init__(self, model, make_optimizer=lambda parameters: torch.optim.SGD(parameters, 0.1), **config):
        self.model, self.twin = model, copy.deepcopy(model)
        self.optimizer, self.twin_optimizer = (make_optimizer([*each.parameters()]) for each in (model, self.twin))
        self.config = config
        self.micro_batches = (config.get("options") or {}).get("gradient_accumulation_steps", 1)
        self.compile()

    def compile(self):
        self.step = on_ipu(self.model, training=True, optimizer=self.optimizer, **self.config)

    def train(self, steps=1, rows=6, **eager):
        for x in torch.randn(steps, rows, 4):
            expected = train_in_eager(self.twin, self.twin_optimizer, [x], 1, self.micro_batches, **eager)[-1]
            torch.testing.assert_close(self.step(x)[1], expected, rtol=1e-4, atol=1e-5)

    def assert_alike(self):
        torch.testing.assert_close(self.model.state_dict(), self.twin.state_dict(), rtol=1e-4, atol=1e-5)
