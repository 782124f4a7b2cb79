"""Whole models, for 20 steps, through real toolchains."""

import importlib

import pytest
import torch
import transformers
from torch import nn

from hal import plugin
from hal.cli.scaffold import write_plugin
from support.training import WAYS, Classifier, Pair, adamw, sgd

STEPS = 20
EACH_WAY = pytest.mark.parametrize("way", WAYS)


def tokens():
    return torch.randint(50, (4, 9))


def bert():
    sizes = {"hidden_size": 16, "num_hidden_layers": 1, "num_attention_heads": 2, "intermediate_size": 32}
    model = transformers.BertForSequenceClassification(transformers.BertConfig(vocab_size=50, **sizes))
    mask = (torch.arange(9) < torch.tensor([[9], [4], [7], [2]])).long()
    return model, adamw, lambda: {"input_ids": tokens(), "attention_mask": mask, "labels": torch.randint(2, (4,))}


def gpt2():
    config = transformers.GPT2Config(vocab_size=50, n_embd=16, n_layer=1, n_head=2, bos_token_id=0, eos_token_id=0)
    return transformers.GPT2LMHeadModel(config), sgd, lambda: dict.fromkeys(("input_ids", "labels"), tokens())


def resnet():
    config = transformers.ResNetConfig(embedding_size=8, hidden_sizes=[8, 16], depths=[1, 1], layer_type="basic")
    model = transformers.ResNetForImageClassification(config)
    return model, sgd, lambda: {"pixel_values": torch.randn(4, 3, 16, 16), "labels": torch.randint(2, (4,))}


class Recurrent(nn.Module):
    def __init__(self):
        super().__init__()
        self.table, self.layers = nn.Embedding(50, 8, padding_idx=0), nn.LSTM(8, 6, 2, batch_first=True, dropout=0.2)

    def forward(self, ids):
        return {"loss": nn.functional.cross_entropy(self.layers(self.table(ids))[0][:, -1], ids[:, 0] % 6)}


def lstm():
    return Recurrent(), adamw, lambda: {"ids": tokens()[:, :4]}


@pytest.mark.slow
@EACH_WAY
@pytest.mark.parametrize("build", [bert, gpt2, resnet, lstm])
def test_on_mhlo(build, way):
    model, optimizer, batch = build()
    report = Pair(model.train(), way, optimizer, tolerance=1e-3).run(STEPS, batch).fast.report
    assert (report.verified, report.route, report.rejected_routes) == (True, "stablehlo-xla", {})


@pytest.mark.slow
@EACH_WAY
def test_an_mlp_on_vulkan(llvmpipe, way):
    assert Pair(Classifier(nn.ReLU(), nn.Dropout()), way, device="vulkan").run(STEPS).fast.report.device == "vulkan:0"


def test_an_mlp_on_a_newly_generated_plugin(tmp_path, monkeypatch):
    monkeypatch.syspath_prepend(tmp_path / write_plugin("fresh", tmp_path))
    name = plugin.register(importlib.import_module("hal_fresh"))
    try:
        for way in WAYS:
            assert Pair(Classifier(nn.ReLU(), nn.Dropout()), way, backend=name).run(STEPS).fast.report.verified
    finally:
        plugin.unregister(name)


@pytest.mark.slow
def test_a_step_on_inductor():
    assert Pair(Classifier(nn.Dropout()), backend="torch", route="inductor").run().fast.report.route == "inductor"


@EACH_WAY
def test_a_lower_precision_keeps_the_weights_in_float32(way):
    pair = Pair(Classifier(nn.Tanh(), nn.Dropout()), way, sgd, 0.03, backend="torch", precision="bfloat16").run()
    assert pair.fast.report.gradient_error > 1e-4 and pair.model.head.weight.dtype == torch.float32
