"""An artifact with a symbolic graph, and what it keeps to stand in for its model."""

import dataclasses
import functools
import json
import pickle
from pathlib import Path

import pytest
import torch
import transformers
from torch import nn
from torch.testing import assert_close

import hal
from hal.store.manifest import checksum
from support.commands import run_hal, run_python
from support.models import Parts, tiny_bert

WORDS = ["[PAD]", "[UNK]", "[CLS]", "[SEP]", "[MASK]", "a", "model", "the", "call", "one"]


def limited():
    return Parts(lambda self, x: (x + self.table[: x.shape[1]]).mean(1), table=torch.randn(40))


@pytest.fixture(scope="module")
def checkpoint(tmp_path_factory):
    folder = tmp_path_factory.mktemp("bert")
    sizes = {"hidden_size": 8, "num_hidden_layers": 1, "num_attention_heads": 2, "intermediate_size": 8}
    config = transformers.BertConfig(vocab_size=len(WORDS), id2label={0: "no", 1: "yes"}, **sizes)
    transformers.BertForSequenceClassification(config).save_pretrained(folder)
    transformers.BertTokenizer(vocab={word: index for index, word in enumerate(WORDS)}).save_pretrained(folder)
    return folder


@pytest.mark.parametrize("how", [{}, {"native": False}, {"backend": "torch"}, {"precision": "bfloat16"}])
def test_it_serves_any_size_in_range(how, tmp_path, exports):
    model = limited()
    hal.compile(model, dynamic=True, inputs=torch.randn(1, 7)).save(tmp_path / "saved")
    loaded = hal.load(tmp_path / "saved", **how)
    for shape in [(3, 5), (1, 1), (4, 40)]:
        x = torch.randn(shape)
        assert_close(loaded(x), model(x), atol=0.05 if "precision" in how else 1e-5, rtol=0)
        assert loaded.report.compilations == 0 or how or shape != (3, 5)
    assert len(exports) == 1 or "backend" in how
    with pytest.raises(hal.InputError, match="at most 40"):
        loaded(torch.ones(1, 41))


def test_a_graph_that_is_traced_again_and_saved_again_keeps_its_limits(tmp_path):
    model = Parts(lambda self, x: x.tanh() @ x.T if x.shape[1] < 9 else x)
    hal.compile(model, dynamic=True, inputs=torch.randn(2, 5)).save(tmp_path / "first")
    moved = hal.load(tmp_path / "first", backend="torch", precision="float32")
    moved(torch.randn(2, 3))
    moved.save(tmp_path / "second")
    for loaded in (moved, hal.load(tmp_path / "second")):
        x = torch.randn(3, 8)
        assert_close(loaded(x), model(x))
        with pytest.raises(hal.InputError, match="at most 8"):
            loaded(torch.ones(2, 9))


def test_another_path_at_size_1_is_saved_too(graphs, tmp_path):
    model = Parts(lambda self, x: x.exp() if x.shape[1] == 1 else x - x.mean(1, keepdim=True))
    for example in ((2, 5), (2, 1), (1, 1)):
        hal.compile(model, backend=graphs, dynamic=True, inputs=torch.randn(example)).save(tmp_path / "saved")
        loaded = hal.load(tmp_path / "saved")
        for x in (torch.randn(3, 1), torch.randn(1, 9)):
            assert_close(loaded(x), model(x))


def test_what_was_compiled_ahead_loads_and_pickles_as_native_code(tmp_path):
    model = limited()
    fast = hal.compile(model, dynamic=True, inputs=torch.randn(1, 2))
    fast.precompile({"x": (1, 4)})
    fast.save(tmp_path / "saved")
    for copy in (hal.load(tmp_path / "saved"), pickle.loads(pickle.dumps(fast))):
        copy.load_state_dict(model.state_dict())
        for x in (torch.randn(2, 1), torch.randn(1, 2), torch.randn(3, 3)):
            assert_close(copy(x), model(x))
        assert copy.report.compilations == 0


def test_buckets_that_split_do_so_in_an_artifact(graphs, tmp_path):
    model, x = nn.Linear(4, 2).eval(), torch.randn(11, 4)
    buckets = {"dims": {"input": 0}, "sizes": [4]}
    hal.compile(model, backend=graphs, buckets=buckets, inputs=x[:3]).save(tmp_path / "saved")
    assert_close(hal.load(tmp_path / "saved")(x), model(x))


@pytest.mark.parametrize("edit", [{"constraints": [["().__class__", ""]]}, {"extents": ["s9"]}, {"results": []}])
def test_sizes_that_make_no_sense_are_refused(edit, graphs, tmp_path):
    hal.compile(limited(), backend=graphs, dynamic=True, inputs=torch.randn(1, 7)).save(tmp_path / "saved")
    manifest = tmp_path / "saved" / "manifest.json"
    document = json.loads(manifest.read_text())
    document["ladders"][0]["sizes"].update(edit)
    manifest.write_text(json.dumps({**document, "checksum": checksum(document)}))
    with pytest.raises(hal.ArtifactError, match="damaged"):
        hal.load(tmp_path / "saved", native=False)


def test_an_artifact_whose_code_does_not_fit_compiles_ahead(graphs, tmp_path):
    model, buckets = Parts(lambda self, x: x * 2), {"dims": {"x": 1}, "sizes": [4, 8]}
    for config, up_to, count in [({"buckets": buckets}, None, 2), ({"dynamic": {"x": 1}}, {"x": (1, 8)}, 4)]:
        hal.compile(model, backend=graphs, inputs=torch.ones(1, 3), **config).save(tmp_path / "saved")
        loaded = hal.load(tmp_path / "saved")
        loaded.precompile(up_to)
        assert loaded.report.compilations == count
        assert_close(loaded(torch.ones(1, 7)), torch.full((1, 7), 2.0))
        assert loaded.report.compilations == count


def test_a_report_that_an_earlier_release_pickled_has_every_field():
    report = hal.Report("mhlo", "cpu")
    del report.dynamic, report.fallback_reasons
    assert pickle.loads(pickle.dumps(report)) == hal.Report("mhlo", "cpu")


def test_version_3_opens():
    """It has a ladder, a rung, a default and a config."""
    loaded = hal.load(Path(__file__).parents[1] / "deployment" / "version_3.hal")
    assert_close(loaded(torch.arange(10.0).view(2, 5), scale=2.0), torch.tensor([4.0, 14.0]))
    assert_close(loaded(torch.ones(1, 1)), torch.tensor([2.0]))
    assert loaded.config.labels == ["no", "yes"]


def test_a_keyword_at_its_default_is_no_new_signature(graphs, tmp_path):
    class Model(nn.Module):
        def forward(self, x, scale=2.0, mode="sum", count=1):
            return getattr(x * scale, mode)() * count

    x = torch.ones(3)
    fast = hal.compile(Model().eval(), backend=graphs, inputs=(x, 2.0))
    fast.save(tmp_path / "saved")
    for each in (fast, hal.load(tmp_path / "saved")):
        assert [each(x), each(x, scale=2.0, mode="sum"), each(x, 2.0, count=1)] == [6, 6, 6]
        assert each.report.compilations == 1
    assert fast(x, count=True) == 6 and fast(x, scale=3.0) == 9
    assert fast.report.compilations == 3


def test_a_default_that_other_code_can_tell_from_no_argument_is_passed_on(graphs):
    def with_own_default(forward):
        return functools.wraps(forward)(lambda self, x, **kwargs: forward(self, x, **{"scale": 5, **kwargs}))

    class Model(nn.Module):
        @with_own_default
        def forward(self, x, scale=1):
            return x * scale

    fast = hal.compile(Model().eval(), backend=graphs)
    assert [fast(torch.ones(()), scale=1), fast(torch.ones(()))] == [1, 5]
    model, ids = tiny_bert(), torch.ones(1, 3).long()
    model.config.output_hidden_states = True
    fast = hal.compile(model, backend=graphs)
    for value in (True, None):
        assert fast(ids, output_hidden_states=value).keys() == model(ids, output_hidden_states=value).keys()
    model.config.output_hidden_states = False
    assert fast(ids).hidden_states is None


def test_a_plain_config_is_kept_if_it_has_json(graphs, tmp_path):
    @dataclasses.dataclass
    class Settings:
        width: int
        more: dict

    for config in (Settings(4, {"names": ["a"]}), Settings(4, {"lock": print})):
        hal.compile(Parts(lambda self, x: -x, config=config), backend=graphs, inputs=torch.ones(1)).save(tmp_path / "m")
        loaded = hal.load(tmp_path / "m")
        if "names" in config.more:
            assert (loaded.config.width, loaded.config.more["names"]) == (4, ["a"])
        else:
            assert not hasattr(loaded, "config")
        assert not hasattr(loaded, "tokenizer")


@pytest.mark.slow
@pytest.mark.parametrize("flags", [["--dynamic", "--up-to", "input_ids=1,2"], []])
def test_a_checkpoint_s_artifact_takes_its_tokenizer_s_output_and_text(flags, checkpoint, tmp_path, capfd):
    saved, texts = tmp_path / "saved", ["a model", "the one call"] if flags else ["a model"]
    report = run_hal(capfd, "compile", checkpoint, *flags, "-o", saved, "--json").json
    assert list(report["inputs"]) == ["input_ids", "attention_mask", "token_type_ids"]
    model, loaded = transformers.AutoModelForSequenceClassification.from_pretrained(checkpoint), hal.load(saved)
    inputs = loaded.tokenizer(texts, padding=True if flags else "max_length", max_length=128, return_tensors="pt")
    expected = model(**inputs).logits
    assert_close(loaded(**inputs, return_dict=True, output_attentions=False).logits, expected)
    assert_close(loaded(inputs.input_ids, inputs.attention_mask).logits, expected)
    assert type(loaded.config) is transformers.BertConfig and loaded.config.id2label[1] == "yes"
    shown = run_hal(capfd, "run", saved, *texts, "--json").json["outputs"]["logits"]
    assert_close(torch.tensor(shown["first_values"]), expected.flatten(), atol=1e-5, rtol=1e-4)
    error = run_hal(capfd, "run", saved, "a " * 600, "--json").json["error"]
    assert error["type"] == "InputError" and "602" in error["message"]
    assert not hasattr(hal.load(saved, native=False), "tokenizer")
    if flags:
        fresh = hal.load(saved)
        fresh(inputs.input_ids[:1, :2], inputs.attention_mask[:1, :2])
        assert fresh.report.compilations == 0 and report["compilations"] == 6
        classify = transformers.pipeline("text-classification", model=loaded, tokenizer=loaded.tokenizer)
        assert classify(texts[0])[0]["score"] == pytest.approx(expected[0].softmax(0).max().item(), abs=1e-5)


def test_text_is_refused_without_a_tokenizer(graphs, tmp_path, capfd):
    hal.compile(limited(), backend=graphs, inputs=torch.ones(1, 2)).save(tmp_path / "saved")
    assert "takes no text" in run_hal(capfd, "run", tmp_path / "saved", "hello").err


@pytest.mark.slow
def test_native_code_for_a_rung_loads_without_the_tracer(tmp_path):
    model = limited()
    hal.compile(model, dynamic=True, inputs=torch.randn(1, 7)).save(tmp_path / "saved")
    done = run_python(
        f"""
        import sys, torch, hal
        print(hal.load({str(tmp_path / "saved")!r})(torch.ones(2, 5)).tolist())
        assert "torch._dynamo" not in sys.modules and "sympy" not in sys.modules, "they take seconds to import"
        """
    )
    assert done.code == 0, done.err
    assert_close(torch.tensor(json.loads(done.out)), model(torch.ones(2, 5)))
