"""Modules, and small whole models."""

from __future__ import annotations

from typing import Any, Callable

import torch
from torch import Tensor, nn

from hal import demo
from hal.conformance.case import Case, Maker, Subject, floats, integers

CASES: list[Case] = []


def case(name: str, build: Callable[[], nn.Module], *inputs: Maker, basic: bool = False) -> None:
    """Add a case. Norms get statistics and weights that are not the neutral ones they start with."""

    def run(subject: Subject) -> None:
        model = build().eval()
        for norm in (module for module in model.modules() if "Norm" in type(module).__name__):
            for tensor in (*norm.parameters(False), *norm.buffers(False)):
                tensor.data = torch.rand(tensor.shape) + 0.5 if tensor.is_floating_point() else tensor.data
        subject.agrees(model, *(tuple(make() for make in inputs) for _ in range(2)))

    CASES.append(Case(name, run, basic))


class _Attention(nn.Module):
    def __init__(self, need_weights: bool) -> None:
        super().__init__()
        self.attention = nn.MultiheadAttention(8, 2, batch_first=True)
        self.need_weights = need_weights

    def forward(self, x: Tensor, lengths: Tensor) -> Any:
        padding = torch.arange(x.shape[1]) >= lengths[:, None]
        return self.attention(x, x, x, key_padding_mask=padding, need_weights=self.need_weights)


def _convolution(inputs: int, outputs: int, size: int = 3, stride: int = 1, groups: int = 1) -> nn.Module:
    convolution = nn.Conv2d(inputs, outputs, size, stride, size // 2, groups=groups, bias=False)
    return nn.Sequential(convolution, nn.BatchNorm2d(outputs), nn.ReLU6())


class _UNet(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.down, self.bottom = _convolution(3, 8), nn.Sequential(nn.MaxPool2d(2), _convolution(8, 16))
        self.up = nn.ConvTranspose2d(16, 8, 2, 2)
        self.out = nn.Sequential(_convolution(16, 8), nn.Upsample(scale_factor=2, mode="bilinear"), nn.Conv2d(8, 2, 1))

    def forward(self, x: Tensor) -> Any:
        skip = self.down(x)
        return self.out(torch.cat([skip, self.up(self.bottom(skip))], 1))


class _MobileNet(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.stem = _convolution(3, 8, stride=2)
        self.expand = nn.Sequential(_convolution(8, 24, 1), _convolution(24, 24, 5, groups=24), nn.Hardswish())
        self.gate = nn.Sequential(nn.AdaptiveAvgPool2d(1), nn.Conv2d(24, 24, 1), nn.Hardsigmoid())
        self.project = nn.Conv2d(24, 8, 1)
        self.head = nn.Sequential(nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Dropout(), nn.Linear(8, 5))

    def forward(self, x: Tensor) -> Any:
        x = self.stem(x)
        wide = self.expand(x)
        return self.head(x + self.project(wide * self.gate(wide)))


sequence, picture, lengths = floats(2, 5, 8), floats(2, 3, 12, 12), integers(2, low=1, high=6)

case("module/linear", lambda: nn.Linear(8, 3), sequence, basic=True)
case("module/layer_norm", lambda: nn.LayerNorm(8), sequence, basic=True)
case("module/convolution", lambda: _convolution(3, 4), picture, basic=True)
case("module/group_norm", lambda: nn.GroupNorm(1, 3), picture)
case("module/instance_norm", lambda: nn.InstanceNorm2d(3, affine=True), picture)
case(
    "module/activations",
    lambda: nn.Sequential(nn.GELU(), nn.SiLU(), nn.PReLU(), nn.Mish(), nn.ELU(), nn.GLU()),
    sequence,
)
case("module/attention", lambda: _Attention(need_weights=True), sequence, lengths)
case("module/attention_without_weights", lambda: _Attention(need_weights=False), sequence, lengths)
case("module/embedding_bag", lambda: nn.EmbeddingBag(10, 4), integers(3, 5, low=0))
case("module/gru", lambda: nn.GRU(8, 4, batch_first=True), sequence)
case("model/mlp", lambda: nn.Sequential(nn.Linear(8, 16), nn.ReLU(), nn.Linear(16, 2)), sequence, basic=True)
case("model/transformer", demo.Transformer, integers(2, 7, low=0), basic=True)
case("model/encoder_decoder", lambda: nn.Transformer(8, 2, 1, 1, 16, batch_first=True), sequence, sequence)
case("model/lstm", lambda: nn.LSTM(8, 6, 2, batch_first=True, bidirectional=True), sequence)
case("model/unet", _UNet, picture)
case("model/mobilenet", _MobileNet, picture)
