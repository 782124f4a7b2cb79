"""What an artifact holds and leaves out, and how it stands up to changes of its files."""

import json
import os
import stat

import pytest
import safetensors.torch
import torch
import transformers
from torch import nn
from torch.testing import assert_close

import hal
from hal.cli.files import write_output
from hal.store.weights import read_weights
from support.commands import run_hal
from support.models import Function, Parts, mlp, tiny_bert

X = torch.linspace(-2, 2, 8).view(2, 4)
PRIVATE = torch.linspace(1234, 5678, 8).view(2, 4)


def contents(path):
    return b"".join(file.read_bytes() for file in path.iterdir())


class Limited(nn.Module):
    def __init__(self):
        super().__init__()
        self.table = nn.Embedding(5, 4)

    def forward(self, ids, x):
        if ids.shape[1] > 9 or x.shape[0] != 2:  # CONFIDENTIAL
            raise ValueError("too long")
        if not (x > -9).all():  # CONFIDENTIAL
            raise ValueError("too small")
        return self.table(ids).flip(1).cumsum(1).sort(1).values * x.sum()  # CONFIDENTIAL


@pytest.mark.parametrize(
    "fields", [{"dynamic": True}, pytest.param({"route": "stablehlo-iree"}, marks=pytest.mark.slow)]
)
def test_it_holds_no_path_or_line_of_the_source(fields, tmp_path):
    model, ids = Limited().eval(), torch.tensor([[0, 1, 2], [3, 4, 0]])
    fast = hal.compile(model, inputs=(ids, X), **fields)
    fast.save(tmp_path / "a")
    held = contents(tmp_path / "a")
    secrets = ("CONFIDENTIAL", "test_contents.py", os.path.dirname(__file__), "site-packages", "/tmp/")
    assert [text for text in secrets if text.encode() in held] == []
    loaded = hal.load(tmp_path / "a")
    assert_close(loaded(ids, X), model(ids, X))
    assert loaded.report.compilations == 0 and loaded.report.dynamic.keys() == fast.report.dynamic.keys()
    with pytest.raises(IndexError, match="in table"):
        loaded(ids + 5, X)


def test_it_does_not_say_where_the_checkpoint_was(tmp_path):
    (checkpoint := tmp_path / "CONFIDENTIAL").mkdir()
    (checkpoint / "vocab.txt").write_text("\n".join(["[PAD]", "[UNK]", "[CLS]", "[SEP]", "[MASK]", "word"]))
    tiny_bert().save_pretrained(checkpoint)
    model = transformers.AutoModelForSequenceClassification.from_pretrained(checkpoint)
    tokenizer = transformers.BertTokenizer.from_pretrained(checkpoint, extra_file=str(checkpoint / "extra"))
    hal.compile(model, backend="torch", inputs={"input_ids": "int64[1,4]"}).save(tmp_path / "a", tokenizer)
    assert b"CONFIDENTIAL" not in contents(tmp_path / "a")
    assert hal.load(tmp_path / "a").tokenizer("word") == tokenizer("word")


def test_another_library_s_config_loses_only_its_origin(tmp_path):
    model = Parts(lambda self, x: -x, config={"_name_or_path": "/CONFIDENTIAL", "labels_file": "/data/labels"})
    hal.compile(model, backend="torch", inputs=X).save(tmp_path / "a")
    assert hal.load(tmp_path / "a").config == {"labels_file": "/data/labels"}


class Keeps(nn.Module):
    def __init__(self):
        super().__init__()
        self.unused_weight = nn.Parameter(X + 1)
        self.offset, self.previous, self.total = X + 2, X + 3, X + 4
        self.rows, self.last, self.copy = (PRIVATE.clone() for _ in range(3))
        self.register_buffer("scratch", PRIVATE.clone(), persistent=False)

    def forward(self, x):
        previous, self.previous, self.last = self.previous, x + 1, x.detach()
        self.copy.copy_(x)
        self.total += x
        return previous, self.total + self.offset


def test_it_holds_only_tensors_that_are_read_or_in_the_state_dict(tmp_path):
    model = Keeps().eval()
    hal.compile(Keeps().eval(), backend="torch", inputs=X).save(tmp_path / "a")
    assert PRIVATE.numpy().tobytes() not in contents(tmp_path / "a")
    loaded = hal.load(tmp_path / "a")
    assert_close(loaded.state_dict(), model.state_dict())
    for x in (X * 2, PRIVATE):
        assert_close(loaded(x), model(x))
    loaded.save(tmp_path / "a")
    assert PRIVATE.numpy().tobytes() not in contents(tmp_path / "a")
    assert_close(hal.load(tmp_path / "a")(X), model(X))


def test_saving_again_keeps_the_permissions(tmp_path):
    path, results = tmp_path / "a", tmp_path / "results"
    hal.compile(mlp(), backend="torch", inputs=X).save(path)
    results.touch(0o600), path.chmod(0o710), next(path.glob("*.safetensors")).chmod(0o600)
    hal.compile(mlp(), backend="torch", inputs=X[:1]).save(path)
    write_output(results, b"new")
    modes = [stat.S_IMODE(file.stat().st_mode) for file in (path, results, *path.iterdir())]
    assert modes[0] == 0o710 and set(modes[1:]) == {0o600}


def test_overwriting_the_files_does_not_change_a_loaded_model(tmp_path):
    model = mlp()
    hal.compile(model, backend="torch", inputs=X).save(tmp_path / "a")
    loaded = hal.load(tmp_path / "a")
    for file in (tmp_path / "a").iterdir():
        with file.open("r+b") as stream:
            stream.write(bytes(file.stat().st_size))
    assert_close(loaded(X), model(X))
    assert_close(loaded.state_dict(), model.state_dict())


def test_weights_are_read_as_safetensors_reads_them_and_aligned(tmp_path):
    dtypes = [torch.bool, torch.uint8, torch.int16, torch.uint32, torch.bfloat16, torch.float8_e4m3fn, torch.float64]
    shapes = [(), (0, 3), (3,), (2, 5)]
    tensors = {f"{dtype}{shape}": (torch.rand(shape) * 9).to(dtype) for dtype in dtypes for shape in shapes}
    safetensors.torch.save_file(tensors, tmp_path / "weights", {"note": "text"})
    found, _ = read_weights(tmp_path / "weights")
    assert all(tensor.untyped_storage().resizable() for tensor in found.values()), "NumPy has seen their memory"
    assert_close(found, tensors, rtol=0, atol=0)
    assert not any(tensor.data_ptr() % 64 for tensor in found.values())


@pytest.mark.parametrize("manifest", [b'{"format": "hal-', b"", None])
def test_a_damaged_artifact_can_be_saved_again(manifest, tmp_path):
    path, fast = tmp_path / "a", hal.compile(mlp(), backend="torch", inputs=X)
    hal.compile(mlp(), backend="torch", inputs=X).save(path)
    os.truncate(next(path.glob("*.safetensors")), 9)
    (path / "notes.txt").write_text("mine")
    (path / "manifest.json").unlink() if manifest is None else (path / "manifest.json").write_bytes(manifest)
    fast.save(path)
    assert_close(hal.load(path)(X), fast(X))
    assert set(os.listdir(path)) == {
        "notes.txt",
        "manifest.json",
        *json.loads((path / "manifest.json").read_text())["files"],
    }


def test_an_int8_artifact_rounds_new_float_weights_as_compiling_does(tmp_path):
    def make():
        layers = nn.Embedding(9, 16), nn.ConvTranspose1d(8, 4, 2), nn.Linear(17, 8)
        return nn.Sequential(*layers).eval()

    ids, retrained = torch.arange(8).view(1, 8), make()
    hal.compile(make(), inputs=ids, quantize="int8").save(tmp_path / "a")
    loaded = hal.load(tmp_path / "a")
    loaded.load_state_dict(retrained.state_dict())
    assert_close(loaded(ids), hal.compile(retrained, backend="torch", quantize="int8")(ids))
    loaded.load_state_dict(loaded.state_dict())
    with pytest.raises(hal.ModelLoadError, match=r"0\.weight has the shape \[2, 16\]"):
        loaded.load_state_dict({**retrained.state_dict(), "0.weight": torch.ones(2, 16)})


def test_another_autocast_is_refused_unless_the_model_was_called_under_it(tmp_path):
    model = Function(lambda x: (x @ x.T).sum())
    hal.compile(model, backend="torch", inputs=X).save(tmp_path / "product")
    unaffected = hal.compile(Function(torch.neg), backend="torch", inputs=X)
    with torch.autocast("cpu"):
        unaffected(X)
    unaffected.save(tmp_path / "negation")
    hal.load(tmp_path / "negation").save(tmp_path / "negation")
    with torch.autocast("cpu"):
        assert_close(hal.load(tmp_path / "negation")(X), -X)
        with pytest.raises(hal.InputError, match=r"compiled with no autocast .*, not autocast on cpu"):
            hal.load(tmp_path / "product")(X)


def test_the_run_command_uses_the_saved_autocast(tmp_path, capfd):
    with torch.autocast("cpu"):
        hal.compile(mlp(), backend="torch", inputs=X).save(tmp_path / "a")
    assert "bfloat16" in run_hal(capfd, "run", tmp_path / "a", "-i", "float32[2,4]").out


def test_strides_that_may_change_the_answer_are_refused(tmp_path):
    model = Function(lambda x: x.contiguous().add_(1).sum())
    hal.compile(model, backend="torch", inputs=X.clone()).save(tmp_path / "a")
    with pytest.raises(hal.InputError, match="not compiled for these strides"):
        hal.load(tmp_path / "a")(X.T.contiguous().T)


def test_a_model_with_its_own_generation_code_is_not_saved_without_it(tmp_path):
    class Greedy(transformers.GPT2LMHeadModel):
        def generate(self, *args, **kwargs):
            return super().generate(*args, **kwargs, suppress_tokens=[1])

    model = Greedy(transformers.GPT2Config(vocab_size=8, n_embd=8, n_layer=1, n_head=1, n_positions=16)).eval()
    with pytest.raises(hal.ArtifactError, match="the model's own generate"):
        hal.compile(model, backend="torch").save(tmp_path / "a")
    assert not (tmp_path / "a").exists()


def test_padding_by_value_is_refused_with_other_weights(tmp_path):
    class Pooled(nn.Module):
        def __init__(self):
            super().__init__()
            self.offset = nn.Parameter(torch.zeros(()))

        def forward(self, x):
            return sum(column + self.offset for column in x.unbind(1))  # The loop fixes the length.

    buckets = {"dims": {"x": 1}, "sizes": [4]}
    hal.compile(Pooled().eval(), backend="torch", inputs=X[:, :3], buckets=buckets).save(tmp_path / "a")
    loaded = hal.load(tmp_path / "a")
    assert_close(loaded(X[:, :3]), X[:, :3].sum(1))
    loaded.load_state_dict({"offset": torch.ones(())})
    with pytest.raises(hal.VerificationError, match="checked with the saved weights"):
        loaded(X[:, :3])
    loaded.load_state_dict({"offset": torch.zeros(())})
    assert_close(loaded(X[:, :3]), X[:, :3].sum(1))
