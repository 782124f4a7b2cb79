import json
import pickle

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

import hal
from hal.api.configuring import resolve_config
from hal.config.files import read_mapping
from hal.config.specs import parse_spec
from support.models import mlp

FILES = {
    "toml": 'backend = "torch"\nrtol = 1e-3\ninputs = ["float32[2,4]"]\n[options]\ncompiler = "eager"\n',
    "json": '{"backend": "torch", "rtol": 1e-3,\n"inputs": ["float32[2,4]"], "options": {"compiler": "eager"}}\n',
    "yaml": "backend: torch\nrtol: 1e-3\ninputs:\n  - float32[2,4]\noptions:\n  compiler: eager\n",
}
SPELLINGS = {
    "clean": lambda text: text.encode(),
    "bom": lambda text: text.encode("utf-8-sig"),
    "utf16": lambda text: text.encode("utf-16"),
    "crlf": lambda text: text.replace("\n", "\r\n").encode(),
    "upper": lambda text: text.upper().encode(),
}


@pytest.mark.parametrize("spelling", SPELLINGS)
@pytest.mark.parametrize("suffix", FILES)
def test_ordinary_files_read_alike(tmp_path, suffix, spelling):
    path = tmp_path / f"hal.{suffix.upper() if spelling == 'upper' else suffix}"
    path.write_bytes(SPELLINGS[spelling](FILES[suffix]))
    report = hal.compile(mlp(), path).report
    assert (report.backend, report.inputs, report.verified) == ("torch", {"input": "float32[2,4]"}, True)
    assert resolve_config(path, {}).rtol == 1e-3


BOMB = "a0: &a0 [x, x]\n" + "".join(f"a{i + 1}: &a{i + 1} [*a{i}, *a{i}]\n" for i in range(30))
BROKEN = [
    ("a.toml", "backend = ", "not valid TOML"),
    ("a.json", '{"backend": }', "line 1"),
    ("a.yaml", "a: [1\nb: 2", "line 2"),
    ("a.json", '{"verify": true, "verify": false}', "twice"),
    ("a.yaml", "verify: true\nverify: false", "twice"),
    ("a.yaml", "!!python/object/apply:os.getcwd []", "not valid YAML"),
    ("a.yaml", "verify: !!bool maybe", "'maybe' is not a valid bool .at line 1"),
    ("a.yaml", "verify: true\nthreads: !!int ''", "is not a valid int .at line 2"),
    ("a.yaml", "timeout: !!timestamp x", "is not a valid timestamp"),
    ("a.toml", 'verify = true\nbackend =\u00a0"torch"', r"line 2 is 'backend =\\xa0"),
    ("a.json", "```json\n{}\n```", "line 1 is '```json'"),
    ("a.json", "[1]", "named settings"),
    ("a.toml", "\n", "empty"),
    ("a.ini", "a=1", "unknown format"),
    ("a.json", "[" * 50_000 + "]" * 50_000, "limit"),
    ("a.json", " " * 1_000_001, "limit"),
    ("a.yaml", BOMB, "limit"),
    ("a.toml", "a" + ".a" * 15_000 + " = 1", "limit"),
    ("a.toml", "[a" + ' . "a"' * 100_000 + "]", "limit"),
    ("a.yaml", "a: &a [*a]", "limit"),
]


@pytest.mark.parametrize(("name", "text", "cause"), BROKEN, ids=range(len(BROKEN)))
def test_broken_file_names_itself_and_the_cause(tmp_path, name, text, cause):
    (tmp_path / name).write_text(text, "utf-8")
    with pytest.raises(hal.ConfigError, match=cause) as caught:
        read_mapping(tmp_path / name)
    assert name in caught.value.message
    assert caught.value.help


@pytest.mark.parametrize(
    ("fields", "said"),
    [
        ({"backnd": "torch"}, "did you mean 'backend'"),
        ({"precision": "float61"}, "did you mean 'float16'"),
        ({"max_variants": 0}, "max_variants"),
        ({"timeout": True}, "number"),
        ({"rtol": float("nan")}, "rtol"),
        ({"inputs": "flaot32[1]"}, "did you mean 'float32'"),
        ({"inputs": {"x": "float32[-1]"}}, "whole numbers"),
        ({"inputs": "float32[100000,100000]"}, "limit"),
        *(({"device": device}, "device") for device in (-1, "", [], 0)),
    ],
)
def test_bad_field(fields, said):
    with pytest.raises(hal.ConfigError, match=said):
        hal.Config(**fields)


@pytest.mark.parametrize(
    ("fields", "kind", "said"),
    [
        ({"backend": "troch"}, hal.BackendNotFoundError, "did you mean 'torch'"),
        ({"options": {"compilr": "eager"}}, hal.ConfigError, "did you mean 'compiler'"),
        ({"options": {"compiler": "inductr"}}, hal.ConfigError, "did you mean 'inductor'"),
        ({"options": {"mode": "default"}}, hal.ConfigError, "Inductor only"),
        ({"device": "cpuu"}, hal.ConfigError, "did you mean 'cpu'"),
        ({"device": "-1"}, hal.ConfigError, "no device named"),
        ({"device": "cuda:99"}, hal.UnavailableError, "name one of: .*cpu"),
        ({"training": True, "gradients": True}, hal.ConfigError, "remove one of the two"),
    ],
)
def test_config_that_the_backend_refuses(fields, kind, said):
    with pytest.raises(kind, match=said):
        hal.compile(mlp(), {"backend": "torch", **fields})


def test_keywords_override_fields_and_single_options(tmp_path):
    path = tmp_path / "hal.json"
    path.write_text(json.dumps({"Backend": "mhlo", "verify": False, "options": {"a": 1, "B": 2}}))
    config = resolve_config(path, {"backend": "torch", "options": {"b": 3}})
    assert (config.backend, config.verify, config.options) == ("torch", False, {"a": 1, "B": 3})


def test_error_names_the_config_file(tmp_path):
    (tmp_path / "hal.toml").write_text('backend = "torch"\n[options]\nspeed = 1\n')
    with pytest.raises(hal.ConfigError, match=r"came from .*hal\.toml"):
        hal.compile(mlp(), tmp_path / "hal.toml")


def test_torch_objects_name_devices_and_precisions():
    config = hal.Config(device=torch.device("cuda", 1), precision=torch.bfloat16)
    assert (config.device, config.precision) == ("cuda:1", "bfloat16")


def test_check_lists_every_problem():
    report = hal.check(mlp(), backend="torch", device="cpuu", training=True, gradients=True, options={"a": 1, "b": 2})
    assert not report.ok
    assert sorted(p.code for p in report.problems) == [
        "invalid-value",
        "unknown-device",
        "unknown-key",
        "unknown-key",
    ]
    assert len(hal.check(mlp(), {"rtol": -1, "atol": -1}).problems) == 2
    assert hal.check(mlp(), backend="torch", inputs="float32[2,4]").ok
    assert [p.code for p in hal.check(mlp(), backend="torch", inputs="float32[2,5]").problems] == ["input"]


@given(
    st.sampled_from(["float32", "int64", "bool"]),
    st.lists(st.integers(0, 99), max_size=4),
    st.sampled_from(["", " "]),
)
def test_specs_round_trip(dtype, shape, gap):
    assert parse_spec(f"{dtype}{gap}[{f',{gap}'.join(map(str, shape))}]") == (dtype, tuple(shape))


@pytest.mark.parametrize("name", [name for name in hal.__all__ if name.endswith("Error")])
def test_errors_pickle(name):
    error = getattr(hal, name)("cause", code="some-code", help="fix", notes=["context"], backend="b", stage="s")
    copy = pickle.loads(pickle.dumps(error))
    assert copy.to_dict() == error.to_dict()
    assert str(copy) == "error[some-code]: cause\n  note: context\n  help: fix"


def test_dots_in_toml_strings_and_comments_are_no_keys(tmp_path):
    dots = "a." * 100
    (tmp_path / "a.toml").write_text(f"# {dots}\nb = '{dots}'\nc = \"\\\"{dots}\"\nd = '''\n{dots}a = 1'''\n")
    assert read_mapping(tmp_path / "a.toml") == {"b": dots, "c": f'"{dots}', "d": f"{dots}a = 1"}
