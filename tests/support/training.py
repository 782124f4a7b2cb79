"""Small models that train, and holding a compiled one to eager PyTorch."""

import copy

import torch
from torch import nn
from torch.nn import functional as F
from torch.testing import assert_close

import hal

WAYS = ("gradients", "training")


class Classifier(nn.Module):
    def __init__(self, *layers):
        super().__init__()
        self.body = nn.Sequential(nn.Linear(4, 8), *(layers or [nn.Tanh()]))
        self.head = nn.Linear(8, 3)

    def forward(self, x, labels):
        logits = self.head(self.body(x))
        return {"loss": F.cross_entropy(logits, labels), "logits": logits}


def batch(rows=6):
    return {"x": torch.randn(rows, 4), "labels": torch.randint(3, (rows,))}


def adamw(model):
    return torch.optim.AdamW(model.parameters(), 0.01)


def sgd(model):
    return torch.optim.SGD(model.parameters(), 0.05, momentum=0.9)


def eager_step(model, optimizer, inputs):
    optimizer.zero_grad()
    loss = model(**inputs)["loss"]
    loss.backward()
    optimizer.step()
    return loss.detach()


class Pair:
    """A compiled model and its eager twin, which take the same steps from the same seeds."""

    def __init__(self, model, way="training", make_optimizer=adamw, tolerance=1e-4, **config):
        self.model, self.twin, self.way, self.steps = model, copy.deepcopy(model), way, 0
        self.optimizer, self.twin_optimizer = make_optimizer(model), make_optimizer(self.twin)
        fields = {"gradients": True} if way == "gradients" else {"training": True, "optimizer": self.optimizer}
        self.fast = hal.compile(model, **fields, **config)
        self.tolerance = {"rtol": tolerance, "atol": tolerance}

    def step(self, inputs=None):
        inputs, self.steps = inputs or batch(), self.steps + 1
        with torch.random.fork_rng():
            torch.manual_seed(self.steps)
            loss = (
                eager_step(self.fast, self.optimizer, inputs)
                if self.way == "gradients"
                else self.fast(**inputs)["loss"]
            )
            torch.manual_seed(self.steps)
            assert_close(loss, eager_step(self.twin, self.twin_optimizer, inputs), **self.tolerance)

    def run(self, count=3, make=batch):
        for _ in range(count):
            self.step(make())
        return self.assert_alike()

    def assert_alike(self):
        assert_close(self.model.state_dict(), self.twin.state_dict(), **self.tolerance)
        assert_close(self.optimizer.state_dict()["state"], self.twin_optimizer.state_dict()["state"], **self.tolerance)
        return self


def assert_same_gradients(model, *inputs, loss=lambda result: result.square().sum(), fast=None, **config):
    """Those of the parameters and the inputs; None where eager has none."""
    twin, found = copy.deepcopy(model), []
    fast = hal.compile(model, gradients=True, **config) if fast is None else fast
    for each in (fast, twin):
        own = copy.deepcopy(inputs)
        each.zero_grad()
        torch.manual_seed(1)
        loss(result := each(*own)).backward()
        found.append((result, [tensor.grad for tensor in (*own, *each.parameters())], dict(each.named_buffers())))
    assert_close(*found, rtol=1e-4, atol=1e-5)
    return fast
