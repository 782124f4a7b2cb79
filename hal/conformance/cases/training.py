"""Gradients, and whole training steps."""

from __future__ import annotations

import copy
from typing import Any, Callable, Sequence

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from hal._torch.tracing import OLDEST_FOR_GRAPHS
from hal.conformance.case import Case, Excluded, Function, Maker, Subject, expect, floats, integers, tensors_of
from hal.registry.loading import registry

CASES: list[Case] = []

_STEPS = 3


def gradients_of(model: Callable[..., Any], inputs: Any, leaves: Sequence[Tensor]) -> tuple[Any, list[Tensor]]:
    """The result, and the leaves' gradients for a random weighting of it. An unused leaf gets zeros."""
    torch.manual_seed(0)
    result = model(*inputs)
    outputs = [tensor for tensor in tensors_of(result) if tensor.requires_grad]
    weights = [
        torch.randn(each.shape, dtype=torch.complex64 if each.is_complex() else torch.float32).to(each)
        for each in outputs
    ]
    found = torch.autograd.grad(outputs, leaves, weights, allow_unused=True) if outputs else [None] * len(leaves)
    return result, [torch.zeros_like(leaf) if each is None else each for each, leaf in zip(found, leaves)]


def exclude_without_graphs(subject: Subject) -> None:
    """Exclude a backend for which the core cannot take gradients."""
    if registry().find(subject.config["backend"].lower()).backend.needs_model:
        raise Excluded("the backend takes no graphs")
    if torch.__version__ < OLDEST_FOR_GRAPHS:
        raise Excluded("this torch has no graphs")


def differentiates(name: str, build: Callable[[], Any], *makers: Maker) -> None:
    """Add a case: the results, the buffers and the gradients of inputs and parameters, in two calls."""

    def outcome(model: nn.Module, inputs: list[Tensor]) -> Any:
        leaves = [tensor for tensor in (*inputs, *model.parameters()) if tensor.requires_grad]
        return (*gradients_of(model, inputs, leaves), [*model.buffers()])

    def run(subject: Subject) -> None:
        exclude_without_graphs(subject)
        built = build()
        model = (built if isinstance(built, nn.Module) else Function(built)).train()
        eager, compiled = copy.deepcopy(model), subject.compile(model, gradients=True)
        for _ in range(2):
            inputs = [tensor.requires_grad_(tensor.is_floating_point()) for tensor in (make() for make in makers)]
            expect(outcome(compiled, inputs), outcome(eager, inputs), "(result, gradients, buffers)")

    CASES.append(Case(f"gradients/{name}", run))


class _Regression(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.layers = nn.Sequential(
            nn.Linear(8, 16, bias=False), nn.BatchNorm1d(16), nn.Tanh(), nn.Dropout(), nn.Linear(16, 1)
        )

    def forward(self, x: Tensor) -> Any:
        return F.mse_loss(self.layers(x), x[:, :1].sin())


def trains(name: str, build: Callable[[Any], torch.optim.Optimizer]) -> None:
    """Add a case: the losses, and then the state of the model and the optimizer."""

    def run(subject: Subject) -> None:
        exclude_without_graphs(subject)
        eager = copy.deepcopy(model := _Regression())
        optimizer, own = build(model.parameters()), build(eager.parameters())
        step = subject.compile(model, training=True, optimizer=optimizer)
        for seed, batch in enumerate(torch.randn(_STEPS, 6, 8)):
            torch.manual_seed(seed)
            loss = step(batch)
            torch.manual_seed(seed)
            own.zero_grad()
            (expected := eager(batch)).backward()
            own.step()
            expect(loss, expected, "the loss")
        expect(model.state_dict(), eager.state_dict(), "the model's state")
        state, wanted = (dict(sorted(each.state_dict()["state"].items())) for each in (optimizer, own))
        expect(state, wanted, "the optimizer's state")

    CASES.append(Case(f"training/{name}", run))


def _convolutions() -> nn.Module:
    return nn.Sequential(
        nn.Conv2d(3, 4, 3, 2, 1, bias=False),
        nn.BatchNorm2d(4),
        nn.Conv2d(4, 6, (2, 3), dilation=(2, 1), groups=2),
        nn.ConvTranspose2d(6, 2, 3, 2, 1, 1),
    )


def _pools(x: Tensor) -> Any:
    means = F.avg_pool2d(x, 3, 2, 1, ceil_mode=True, count_include_pad=False), F.adaptive_avg_pool2d(x, (5, 3))
    return (F.max_pool2d(x, 3, 2, 1), *means, F.interpolate(x, scale_factor=1.5, mode="bilinear"))


def _language(logits: Tensor, labels: Tensor) -> Any:
    return F.cross_entropy(logits, labels, ignore_index=0, label_smoothing=0.1), F.gelu(F.layer_norm(logits, [8]))


differentiates("convolutions", _convolutions, floats(2, 3, 12, 12))
differentiates("pooling", lambda: _pools, floats(2, 3, 12, 12))
differentiates("losses", lambda: _language, floats(6, 8), integers(6, low=0, high=8))
differentiates(
    "embedding", lambda: nn.Sequential(nn.Embedding(10, 4, padding_idx=0), nn.Dropout()), integers(3, 5, low=0)
)
differentiates("attention", lambda: nn.TransformerEncoderLayer(8, 2, 16, batch_first=True), floats(2, 5, 8))
differentiates("lstm", lambda: nn.LSTM(4, 3, 2, dropout=0.5), floats(2, 2, 4))
trains("sgd", lambda parameters: torch.optim.SGD(parameters, 0.1, momentum=0.9, nesterov=True, weight_decay=0.1))
trains("adamw", lambda parameters: torch.optim.AdamW(parameters, 0.01, amsgrad=True))
