"""The benchmarks' models, and each engine as a function with no arguments that returns the model's results."""

import functools
import importlib
import json
import os
import runpy
import subprocess
import sys
import tempfile
from pathlib import Path

import torch
from torch import nn

import hal

_HUB = runpy.run_path(str(Path(__file__).parents[1] / "support" / "hub.py"))
MODELS, MLP = _HUB["TEXT_MODELS"] + _HUB["IMAGE_MODELS"], "mlp"
DEPTHS = ["6 layers", "60 layers"]
_TOKENS = {"distilbert/distilgpt2": 64}


class EveryResult(nn.Module):
    """Every engine computes the same thing: all that the model returns, as a tuple."""

    def __init__(self, model, names):
        super().__init__()
        self.model, self.names = model, names

    def forward(self, *inputs):
        return self.model(**dict(zip(self.names, inputs))).to_tuple()


def _internal(module, older_module):
    """A module of hal's, also in an older checkout. It is imported late, as the oldest have it under neither name."""
    try:
        return importlib.import_module(module)
    except ModuleNotFoundError:
        return importlib.import_module(older_module)


def pretrained(name):
    return _internal("hal.integrations.transformers.loading", "hal.huggingface.loading").load_pretrained(name, False)


def input_specs(model):
    return _internal("hal.integrations.transformers.inputs", "hal.huggingface.inputs").specs_from_config(model)


def examples(specs, model):
    """Keyword inputs."""
    return _internal("hal.frontend.examples", "hal.model.examples").example_arguments(specs, model, 1)[1]


def load(name, batch):
    """The model, and its positional inputs."""
    if name == MLP:
        layers = [nn.Linear(64, 64), nn.ReLU(), nn.Linear(64, 64), nn.ReLU(), nn.Linear(64, 64)]
        return nn.Sequential(*layers).eval(), (torch.randn(batch, 64),)
    model = pretrained(name)
    specs = input_specs(model)
    model.config.use_cache = False
    specs = {key: spec.replace(",128]", f",{_TOKENS.get(name, 128)}]") for key, spec in specs.items()}
    inputs = examples({key: spec.replace("[1,", f"[{batch},") for key, spec in specs.items()}, model)
    return EveryResult(model, list(inputs)).eval(), tuple(inputs.values())


def eager(model, inputs):
    return lambda: model(*inputs)


def through_hal(model, inputs, **config):
    return eager(hal.compile(model, inputs=inputs, **config), inputs)


def inductor(model, inputs):
    torch.compiler.reset()
    return eager(torch.compile(model, dynamic=False, options={"freezing": True}), inputs)


def onnx_engines(model, inputs, with_int8=False):
    """ONNX Runtime and OpenVINO, from one export. ONNX Runtime's int8 is its dynamic quantization."""
    import onnx
    import onnxruntime
    import openvino
    from onnxruntime.quantization import quantize_dynamic

    with tempfile.TemporaryDirectory() as folder:
        files = {"ONNX Runtime": str(Path(folder, "model.onnx"))}
        torch.onnx.export(model, inputs, files["ONNX Runtime"], dynamo=True, verbose=False)
        if with_int8:
            files["ONNX Runtime int8"], exported = str(Path(folder, "int8.onnx")), onnx.load(files["ONNX Runtime"])
            exported.graph.ClearField("value_info")  # Its shapes go stale as the quantizer transposes weights.
            quantize_dynamic(exported, files["ONNX Runtime int8"], per_channel=True)
        sessions = {
            name: onnxruntime.InferenceSession(file, providers=["CPUExecutionProvider"]) for name, file in files.items()
        }
        settings = {"INFERENCE_PRECISION_HINT": "f32", "PERFORMANCE_HINT": "LATENCY"}
        settings.update(INFERENCE_NUM_THREADS=torch.get_num_threads())
        request = openvino.Core().compile_model(files["ONNX Runtime"], "CPU", settings).create_infer_request()
    arrays = [tensor.numpy() for tensor in inputs]
    feed = {argument.name: array for argument, array in zip(sessions["ONNX Runtime"].get_inputs(), arrays)}
    return {
        **{name: functools.partial(session.run, None, feed) for name, session in sessions.items()},
        "OpenVINO": lambda: request.infer(arrays, share_inputs=True, share_outputs=True).to_tuple(),
    }


def in_fresh_process(script, *arguments):
    """What `script --one ...` prints last, with empty caches."""
    with tempfile.TemporaryDirectory() as cache:
        environment = {**os.environ, "TORCHINDUCTOR_CACHE_DIR": cache, "HAL_CACHE_DIR": cache}
        printed = subprocess.check_output([sys.executable, script, "--one", *map(str, arguments)], env=environment)
    return json.loads(printed.splitlines()[-1])


def short(name):
    return name.rpartition("/")[2].partition("-base")[0].partition("-L6")[0]


def print_header(*columns):
    print_row(*columns)
    print("|---" * len(columns) + "|")


def print_row(*cells):
    print("| " + " | ".join(map(str, cells)) + " |", flush=True)


def peak_bytes():
    """The most that this process has had resident. `ru_maxrss` would start at its parent's."""
    status = dict(line.split(":", 1) for line in Path("/proc/self/status").read_text().splitlines())
    return int(status["VmHWM"].split()[0]) * 1024
