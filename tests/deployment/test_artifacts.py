import copy
import json
import logging
import os
import pickle
import shutil
import warnings
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy
import pytest
import safetensors.torch
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch import nn
from torch.testing import assert_close

import hal
import hal.demo
from hal.store import folder
from hal.store.manifest import VERSION, checksum, signed_text
from hal.store.signing import sign
from support.commands import run_hal, run_python
from support.models import Function, mlp, tiny_bert

X = torch.linspace(-2, 2, 8).view(2, 4)


@pytest.fixture(scope="module")
def saved(tmp_path_factory):
    torch.manual_seed(0)
    model, path = mlp(), tmp_path_factory.mktemp("saved") / "mlp.hal"
    fast = hal.compile(model, inputs=X, cache=False)
    fast(X[:1])
    fast.save(path)
    return model, path


@pytest.fixture
def artifact(saved, tmp_path):
    return Path(shutil.copytree(saved[1], tmp_path / "copy.hal"))


def rewrite(path, change):
    document = json.loads((path / "manifest.json").read_text())
    change(document)
    document["signature"] = sign(signed_text(document))
    (path / "manifest.json").write_text(json.dumps({**document, "checksum": checksum(document)}))


def test_every_variant_loads_without_compiling_and_weights_stand_once(saved):
    model, path = saved
    loaded = hal.load(path)
    assert_close((loaded(X), loaded(input=X[:1])), (model(X), model(X[:1])))
    assert loaded.report.compilations == 0 and loaded.report.verified
    assert loaded.state_dict().keys() == model.state_dict().keys()
    (weights,) = path.glob("*.safetensors")
    assert len(safetensors.torch.load_file(weights)) == len(model.state_dict())
    with pytest.raises(hal.InputError, match=r"not compiled for input=float32\[3,4\]"):
        loaded(torch.ones(3, 4))


def test_a_loaded_model_takes_new_weights_and_saves_again(saved, tmp_path):
    torch.manual_seed(1)
    loaded, other = hal.load(saved[1]), mlp()
    loaded.load_state_dict(other.state_dict())
    loaded.save(tmp_path / "again")
    assert_close((loaded(X), hal.load(tmp_path / "again")(X[:1])), (other(X), other(X[:1])))


@pytest.mark.parametrize(
    "change", [lambda d: d.update(target="another CPU"), lambda d: d["versions"].update(jaxlib="0.0.1")]
)
def test_native_code_that_does_not_fit_is_rebuilt(saved, artifact, change, caplog):
    rewrite(artifact, change)
    with caplog.at_level(logging.INFO, "hal"):
        loaded = hal.load(artifact)
    assert_close(loaded(X), saved[0](X))
    assert loaded.report.compilations == 1 and loaded.report.verified and "rebuilt" in caplog.text


def test_an_artifact_moves_to_another_backend(saved):
    loaded = hal.load(saved[1], backend="torch")
    assert_close(loaded(X), saved[0](X))
    assert loaded.report.backend == "torch"


def test_version_1_opens():
    """The folder is never made again: every later release must read it as it is."""
    loaded = hal.load(Path(__file__).with_name("version_1.hal"))
    result = loaded(torch.tensor([[1.0, -2.0]]), scale=2)
    assert_close(result, {"y": torch.tensor([[0.0, 6.0]]), "calls": torch.tensor(1)})
    assert loaded(torch.tensor([[1.0, -2.0]]), scale=2)["calls"] == 2


def test_version_2_opens():
    """Its one signature has a context, strides and carried state."""
    loaded = hal.load(Path(__file__).with_name("version_2.hal"))
    with torch.autocast("cpu"):
        results = [loaded(torch.tensor([[1.0, 2.0], [3.0, 4.0]]).t()) for _ in range(2)]
    assert_close(results[1], torch.tensor([[2.0, 6.0], [4.0, 8.0]], dtype=torch.bfloat16))


@pytest.mark.parametrize("trust", [False, True])
def test_a_release_s_artifact_is_upgraded_by_precompiling_and_saving_it(tmp_path, trust):
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always", hal.HalWarning)
        old = hal.load(Path(__file__).with_name("version_1.hal"), trust=trust, backend="mhlo")
    assert all("unsigned or another user's" in str(each.message) for each in caught if each.category is hal.HalWarning)
    old.precompile()
    old.save(tmp_path / "new")
    new = hal.load(tmp_path / "new")
    assert_close(new(torch.tensor([[1.0, -2.0]]), scale=2)["y"], torch.tensor([[0.0, 6.0]]))
    assert new.report.compilations == 0 and not new.report.warnings
    assert folder.read(tmp_path / "new").manifest.foreign is not trust


@pytest.mark.parametrize("version", [1, 6])
def test_a_release_s_pickle_opens_and_compiles_more(version):
    """Each is of a `Linear(2, 2)` that was compiled for one row. Like the folders, it is never made again."""
    loaded = pickle.loads(Path(__file__).with_name(f"version_{version}.pickle").read_bytes())
    for rows in (1, 2):
        assert_close(loaded(torch.ones(rows, 2)), torch.tensor([[3.5, 6.5]] * rows))


@pytest.mark.slow
def test_it_loads_without_the_model_s_library_and_unpickles_nothing(tmp_path):
    model, ids = tiny_bert(), torch.arange(6).view(1, 6)
    hal.compile(model, inputs={"input_ids": ids}).save(tmp_path / "bert")
    done = run_python(
        f"""
        import sys, torch, hal
        sys.modules["transformers"] = None
        sys.addaudithook(lambda event, args: event == "pickle.find_class" and sys.exit(f"unpickled {{args}}"))
        result = hal.load({str(tmp_path / "bert")!r})(input_ids=torch.arange(6).view(1, 6))
        assert "torch._dynamo" not in sys.modules, "it takes seconds to import"
        assert result.logits is result["logits"]
        print(result.logits.tolist())
        """
    )
    assert done.code == 0, done.err
    assert_close(torch.tensor(done.json), model(ids).logits, rtol=1e-4, atol=1e-4)


def test_fallback_random_and_checked_operators_survive(tmp_path):
    model = Function(lambda x, i: (x.nonzero().sum() + x[i], torch.rand(3)))
    inputs = (X, torch.tensor([1, 0]))
    hal.compile(model, inputs=inputs, fallback=True).save(tmp_path / "a")
    for native in (True, False):
        loaded = hal.load(tmp_path / "a", native=native)
        results = [(torch.manual_seed(1), each(*inputs))[1] for each in (loaded, model)]
        assert_close(*results)
        with pytest.raises(hal.InputError):
            loaded(X, torch.tensor([5, 0]))


@given(data=st.data())
def test_any_damage_is_an_artifact_error(saved, tmp_path_factory, data):
    path = Path(shutil.copytree(saved[1], tmp_path_factory.mktemp("damaged") / "a"))
    file = data.draw(st.sampled_from(sorted(file.name for file in path.iterdir())))
    content = bytearray((path / file).read_bytes())
    place, how = data.draw(st.integers(0, len(content) - 1)), data.draw(st.sampled_from(["cut", "flip", "remove"]))
    content[place] ^= 1
    (path / file).unlink()
    if how != "remove":
        (path / file).write_bytes(content[:place] if how == "cut" else content)
    with pytest.raises(hal.ArtifactError):
        hal.load(path)


def test_a_newer_format_asks_for_an_upgrade(artifact):
    rewrite(artifact, lambda document: document.update(version=VERSION + 1))
    with pytest.raises(hal.ArtifactError, match="upgrade hal") as raised:
        hal.load(artifact)
    assert raised.value.code == "artifact-version"


def test_a_path_that_leaves_the_folder_is_refused(artifact):
    (weights,) = artifact.glob("*.safetensors")
    weights.rename(artifact.parent / weights.name)
    rewrite(artifact, lambda d: d["files"].update({f"../{weights.name}": d["files"].pop(weights.name)}))
    with pytest.raises(hal.ArtifactError, match="leaves its folder"):
        hal.load(artifact)


def test_links_are_followed_but_only_to_what_the_checksums_name(saved, tmp_path):
    links = tmp_path / "links"
    links.mkdir()
    for file in saved[1].iterdir():
        (links / file.name).symlink_to(file)
    assert_close(hal.load(links)(X), saved[0](X))
    (weights,) = links.glob("*.safetensors")
    weights.unlink()
    weights.symlink_to(__file__)
    with pytest.raises(hal.ArtifactError, match="altered"):
        hal.load(links)


def test_saving_replaces_only_an_artifact(saved, artifact, tmp_path):
    fast = hal.compile(nn.Tanh().eval(), backend="torch", inputs=X)
    (tmp_path / "notes").mkdir()
    for file in (tmp_path / "notes" / "manifest.json", tmp_path / "file", artifact / "mine.txt"):
        file.write_text("{}")
    (tmp_path / "dated").mkdir()
    for file in (tmp_path / "dated" / "2024010112000000-results.csv", artifact / "2024010112000000-results.csv"):
        file.write_text("mine")
    for path in (tmp_path / "notes", tmp_path / "file", tmp_path / "dated"):
        with pytest.raises(hal.ArtifactError, match="will not replace"):
            fast.save(path)
    fast.save(artifact)
    assert_close(hal.load(artifact)(X), X.tanh())
    assert file.exists() and (artifact / "mine.txt").exists() and len(list(artifact.glob("*.safetensors"))) == 1


def test_a_failed_save_leaves_the_old_artifact_whole(saved, artifact, monkeypatch):
    def full(descriptor):
        raise OSError(28, "No space left on device")

    monkeypatch.setattr(os, "fsync", full)
    with pytest.raises(hal.ArtifactError, match="No space"):
        hal.compile(nn.Tanh().eval(), backend="torch", inputs=X).save(artifact)
    assert_close(hal.load(artifact)(X), saved[0](X))
    assert list(artifact.parent.iterdir()) == [artifact]


def test_a_pickle_needs_no_compilation_and_can_compile_more():
    model = mlp()
    twin = pickle.loads(pickle.dumps(hal.compile(model, inputs=X, cache=False)))
    assert_close(twin(X), model(X))
    assert twin.report.compilations == 0
    assert_close(twin(X[:1]), model(X[:1]))


@pytest.mark.slow
def test_the_commands_save_and_run(capfd, tmp_path):
    model, (ids,) = hal.demo.transformer()
    numpy.save(tmp_path / "ids.npy", ids.numpy())
    assert run_hal(capfd, "compile", "hal.demo:transformer", "-o", tmp_path / "a.hal").code == 0
    flags = ["run", tmp_path / "a.hal", "--json", "--input"]
    done = run_hal(capfd, *flags, f"input_ids={tmp_path / 'ids.npy'}", "-o", tmp_path / "out.safetensors")
    assert done.json["outputs"]["output"]["shape"] == [2, 3]
    assert_close(safetensors.torch.load_file(tmp_path / "out.safetensors"), {"output": model(ids)})
    wrong = run_hal(capfd, *flags, "int64[1,3]")
    assert (wrong.code, wrong.json["error"]["code"]) == (2, "signature")
    assert run_hal(capfd, "run", tmp_path, "--json").json["error"]["type"] == "ArtifactError"


class Marker:
    def __init__(self, *args):
        raise AssertionError("the artifact made an instance")


def set_result(node):
    return lambda document: document["variants"][0]["layout"].update(result=node)


def test_a_stranger_s_artifact_builds_only_plain_data(artifact):
    factory = {"value": {"name": f"{__name__}:Marker"}}
    keys = {"items": ["y"], "attributes": ["default_factory"], "maxlen": None}
    rewrite(artifact, set_result({"class": "collections:defaultdict", "children": ["tensor", factory], **keys}))
    result = hal.load(artifact, native=False)(X)
    assert result.y.shape == (2, 3) and result.default_factory == f"{__name__}:Marker"
    with pytest.raises(KeyError):
        copy.deepcopy(hal.load(artifact, native=False))(X)["other"]
    rewrite(artifact, set_result({"class": "torch.return_types:torch.optim.SGD", "children": ["tensor"] * 2, **keys}))
    rewrite(artifact, lambda document: document["variants"][0]["layout"].update(sources=[1, 1]))
    assert not isinstance(hal.load(artifact, native=False)(X), torch.optim.SGD)


def test_a_stranger_s_artifact_allocates_nothing_that_it_does_not_hold(saved, artifact):
    rewrite(artifact, lambda d: d["variants"][0]["layout"]["inputs"][0].__setitem__(1, [2**50]))
    assert_close(hal.load(artifact, native=False)(X), saved[0](X))
    rewrite(artifact, set_result({"value": {"tuple": {"range": [0, 2**50, 1]}}}))
    assert hal.load(artifact, native=False)(X) == ("range",)
    rewrite(artifact, lambda d: d["model"]["tensors"].update({"a." * 10**5: d["model"]["tensors"]["0.bias"]}))
    with pytest.raises(hal.ArtifactError, match="damaged"):
        hal.load(artifact, native=False)


def test_a_stranger_s_artifact_chooses_neither_the_backend_nor_how_it_is_verified(artifact):
    edits = {"backend": "torch", "verify": False, "rtol": 1e9, "debug": True, "options": {"compiler": "inductor"}}
    rewrite(artifact, lambda document: document["config"].update(edits))
    with pytest.warns(hal.HalWarning, match="made for 'torch'"):
        loaded = hal.load(artifact, native=False)
    loaded(X)
    config = loaded._own.selection.config
    assert (loaded.report.backend, loaded.report.verified, config.rtol, config.debug) == ("mhlo", True, None, False)


@pytest.mark.slow
def test_a_saved_graph_is_not_exported_again_and_runs_on_inductor(saved, monkeypatch):
    monkeypatch.setattr(torch.export, "export", None)
    assert_close(hal.load(saved[1], native=False)(X), saved[0](X))
    assert_close(hal.load(saved[1], backend="torch", options={"compiler": "inductor"})(X), saved[0](X))


def test_every_bucket_is_saved_even_past_max_variants_or_after_refresh(tmp_path):
    buckets = [{"dims": {"input": dim}, "sizes": [2, 4]} for dim in (0, 1)]
    fast = hal.compile(nn.Tanh().eval(), backend="torch", inputs=X, buckets=buckets, max_variants=2)
    fast.refresh()
    fast.save(tmp_path / "a")
    loaded = hal.load(tmp_path / "a")
    for x in (torch.randn(rows, columns) for rows in (1, 3) for columns in (1, 3)):
        assert_close(loaded(x), x.tanh())


def test_tied_weights_of_a_loaded_model_must_stay_equal(tmp_path):
    model = nn.Sequential(nn.Linear(4, 4), nn.Linear(4, 4)).eval()
    model[1].weight.data = model[0].weight.data
    hal.compile(model, backend="torch", inputs=X).save(tmp_path / "a")
    loaded, other = hal.load(tmp_path / "a"), {name: torch.randn_like(t) for name, t in model.state_dict().items()}
    loaded.load_state_dict(other), model.load_state_dict(other)
    assert_close(loaded(X), model(X))
    with pytest.raises(hal.ModelLoadError, match="were one tensor"):
        loaded.load_state_dict(other, assign=True)


def test_saving_into_a_mounted_volume_and_after_a_kill(saved, tmp_path, monkeypatch):
    volume, rename = tmp_path / "volume", os.rename
    for left in ("volume/lost+found", "volume/.volume.abcd1234.partial/artifact", ".volume.abcd1234.partial/artifact"):
        (tmp_path / left).mkdir(parents=True)
    (volume / "e3b0c44298fc1c14-weights.safetensors").touch()  # The digest of nothing.

    def within_the_volume(source, destination):
        if volume not in Path(source).parents or volume not in Path(destination).parents:
            raise OSError(18, "Invalid cross-device link")
        rename(source, destination)

    for name in ("rename", "replace"):
        monkeypatch.setattr(os, name, within_the_volume)
    hal.load(saved[1]).save(volume)
    assert_close(hal.load(volume)(X), saved[0](X))
    assert os.listdir(tmp_path) == ["volume"] and not [
        name for name in os.listdir(volume) if name[:4] in (".vol", "e3b0")
    ]


def test_saves_and_loads_of_one_path_may_overlap(saved, tmp_path):
    bundle, path = folder.read(saved[1]), tmp_path / "a"

    def save_and_load(number):
        folder.write(bundle._replace(tensors={**bundle.tensors, "number": torch.tensor(number)}), path)
        return int(folder.read(path).tensors["number"])

    with ThreadPoolExecutor(4) as pool:
        assert set(pool.map(save_and_load, range(40))) <= set(range(40))
    assert len(list(path.iterdir())) == len(list(saved[1].iterdir())) and os.listdir(tmp_path) == ["a"]


def test_it_loads_in_inference_mode_and_takes_a_hook(saved):
    with torch.inference_mode():
        loaded = hal.load(saved[1])
        assert_close(copy.deepcopy(loaded)(X), saved[0](X))
    loaded.original.register_forward_hook(lambda module, inputs, output: output + 1)
    assert_close(loaded(X), saved[0](X) + 1)


def test_another_backend_does_not_get_the_saved_one_s_options(tmp_path):
    model, x = mlp(), torch.randn(2, 4)
    hal.compile(model, inputs=x, route="stablehlo-xla", options={"runtime": "xla"}).save(tmp_path / "a")
    torch.testing.assert_close(hal.load(tmp_path / "a", backend="torch")(x), model(x))


def test_a_refused_shape_that_buckets_made_is_said_to_be_padded(tmp_path):
    buckets = {"dims": {"input": 1}, "sizes": [4, 8]}
    hal.compile(torch.nn.ReLU().eval(), backend="torch", inputs="float32[1,3]", buckets=buckets).save(tmp_path / "a")
    with pytest.raises(hal.InputError, match=r"float32\[2,8\] .*padded to buckets, from a length of 7"):
        hal.load(tmp_path / "a")(torch.ones(2, 7))
