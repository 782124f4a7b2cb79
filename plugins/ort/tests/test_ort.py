from argparse import Namespace
from dataclasses import replace
from unittest import mock

import onnxruntime
import pytest
import torch
import torch.nn.functional as F
import transformers
from torch.testing import assert_close

import hal
import hal.demo
from hal.conformance import pytest_cases
from hal_ort import providers, session

test_conformance = pytest_cases(backend="ort")


def test_small_results_keep_their_digits():
    class Functions(torch.nn.Module):
        def forward(self, x):
            unary = torch.sigmoid, torch.log1p, F.elu, F.selu, F.silu, F.softplus, F.logsigmoid
            return [function(x) for function in unary], torch.stack([x, torch.zeros_like(x)]).softmax(0)

    sizes = torch.cat([torch.logspace(-36, 38, 500), torch.linspace(0, 100, 500), torch.tensor([torch.inf, torch.nan])])
    model, x = Functions().eval(), torch.cat([sizes, -sizes])
    fast = hal.compile(model, backend="ort", inputs=x, cache=False)
    assert_close(fast(x), model(x), rtol=1e-5, atol=1e-44, equal_nan=True)


def test_it_saves_loads_and_takes_new_weights(tmp_path):
    model, inputs = hal.demo.transformer()
    hal.compile(model, backend="ort", inputs=inputs, options={"threads": 1}, cache=False).save(tmp_path / "saved")
    assert not any(b"demo.py" in file.read_bytes() for file in (tmp_path / "saved").iterdir())
    loaded = hal.load(tmp_path / "saved")
    assert_close(loaded(*inputs), model(*inputs))
    model.classifier.reset_parameters()
    loaded.load_state_dict(model.state_dict())
    assert_close(loaded(*inputs), model(*inputs))
    assert loaded.report.compilations == 0


def test_a_provider_that_is_listed_but_does_not_load_is_unavailable(monkeypatch):
    listed = ["TensorrtExecutionProvider", "CUDAExecutionProvider", "CPUExecutionProvider"]
    monkeypatch.setattr(onnxruntime, "get_available_providers", lambda: listed)
    rows = [(row.name, row.status) for row in hal.devices() if row.backend == "ort"]
    assert rows == [("cuda", "unavailable"), ("tensorrt", "unavailable"), ("cpu", "ready")]
    with pytest.raises(hal.UnavailableError, match="CUDAExecutionProvider"):
        hal.compile(torch.nn.ReLU().eval(), backend="ort", device="cuda", inputs="float32[2]", cache=False)
    assert providers._device("AzureExecutionProvider").status == "ready"  # The one other that loads anywhere.


def test_nodes_on_the_cpu_are_a_warning_unless_all_are(monkeypatch):
    monkeypatch.setattr(providers, "devices", lambda: [hal.Device("azure", description="AzureExecutionProvider")])
    model = torch.nn.ReLU().eval()
    with pytest.raises(hal.UnavailableError, match="runs none of the model"):
        hal.compile(model, backend="ort", inputs="float32[2]", cache=False)
    real, own = onnxruntime.InferenceSession.get_provider_graph_assignment_info, Namespace(ep_name="Azure")
    monkeypatch.setattr(onnxruntime.InferenceSession, real.__name__, lambda self: [*real(self), own])
    with pytest.warns(hal.HalWarning, match="leaves 1 nodes to the CPU: Relu"):
        assert hal.compile(model, backend="ort", inputs="float32[2]", cache=False).report.verified


def test_tensors_pass_by_dlpack(monkeypatch):
    """The CPU plays the GPU."""
    waits, (model, (ids,)) = [], hal.demo.transformer()
    fast = hal.compile(model, backend="ort", inputs=ids, cache=False)
    fast._own.variants.latest().executable._gpu = torch.device("cpu")
    monkeypatch.setattr(torch.cuda, "current_stream", lambda device: Namespace(synchronize=lambda: waits.append(1)))
    assert_close(fast(ids), model(ids))
    assert waits


def test_weights_past_two_gigabytes():
    model, ids = torch.nn.Embedding.from_pretrained(torch.zeros(2**19 + 8, 1024)), torch.tensor([0, 2**19 + 7])
    model.weight[-1] = 3
    assert_close(hal.compile(model.eval(), backend="ort", inputs=ids, verify=False, cache=False)(ids), model(ids))


def test_int8_weights():
    model = torch.nn.Sequential(torch.nn.Embedding(20, 16), torch.nn.Linear(16, 8)).eval()
    fast = hal.compile(model, backend="ort", inputs=torch.tensor([[1, 19]]), quantize="int8", cache=False)
    assert fast.report.verified and 0 < fast.report.quantization_error < 0.02


def test_auto_considers_it():
    fast = hal.compile(torch.nn.ReLU().eval(), backend="auto", inputs="float32[2]", cache=False)
    assert next(candidate for candidate in fast.report.candidates if candidate.backend == "ort").seconds


def test_extremes_over_all_dimensions():
    class Extremes(torch.nn.Module):
        def forward(self, x):
            return x.amax(), x.amin(keepdim=True)

    x = torch.randn(3, 4)
    assert_close(hal.compile(Extremes().eval(), backend="ort", cache=False)(x), Extremes()(x))


def test_it_generates_with_one_session():
    sizes = {"vocab_size": 50, "hidden_size": 16, "intermediate_size": 16, "num_attention_heads": 2}
    model = transformers.LlamaForCausalLM(transformers.LlamaConfig(num_hidden_layers=1, initializer_range=0.4, **sizes))
    fast = hal.compile(model.eval(), backend="ort", cache=False)
    for ids, beams in ((torch.randint(3, 50, (1, 300)), 1), (torch.randint(3, 50, (2, 1)), 3)):
        settings = {"max_new_tokens": 5, "num_beams": beams}
        assert torch.equal(fast.generate(ids, **settings), model.generate(ids, **settings))
    prompts = [torch.randint(3, 50, (1, length)) for length in (300, 2, 40)]
    with hal.Engine(fast, slots=2) as engine:
        answers = [*map(list, [engine.submit(ids, max_new_tokens=40) for ids in prompts])]
    assert answers == [model.generate(ids, max_new_tokens=40)[0, ids.shape[1] :].tolist() for ids in prompts]
    assert fast.report.compilations == 1
    with pytest.raises(hal.InputError, match="out of range"):
        fast.generate(torch.tensor([[50]]), max_new_tokens=1)


def test_a_sliding_window_generates():
    sizes = {"vocab_size": 50, "hidden_size": 16, "intermediate_size": 16, "num_attention_heads": 2}
    config = transformers.MistralConfig(
        num_hidden_layers=1, num_key_value_heads=1, sliding_window=8, initializer_range=0.4, **sizes
    )
    model, ids = transformers.MistralForCausalLM(config).eval(), torch.randint(3, 50, (1, 150))
    fast = hal.compile(model, backend="ort", cache=False)
    assert torch.equal(fast.generate(ids, max_new_tokens=9), model.generate(ids, max_new_tokens=9))


def test_an_encoder_decoder_generates():
    sizes = {"vocab_size": 50, "d_model": 16, "d_kv": 8, "d_ff": 16, "num_layers": 1, "num_heads": 2}
    model = transformers.T5ForConditionalGeneration(transformers.T5Config(decoder_start_token_id=0, **sizes)).eval()
    ids, fast = torch.randint(3, 50, (1, 7)), hal.compile(model, backend="ort", cache=False)
    assert torch.equal(fast.generate(ids, max_new_tokens=4), model.generate(ids, max_new_tokens=4))


def test_a_resident_result_shares_no_memory_with_an_input():
    class PassThrough(torch.nn.Module):
        def forward(self, x):
            return x.clone(), x.clone()

    x = torch.ones(2, 3)
    with mock.patch.object(session, "Session", wraps=session.Session) as build:
        hal.compile(PassThrough().eval(), backend="ort", inputs=x, cache=False)
    request, model = build.call_args.args
    executable = session.Session(replace(request, resident_inputs=(0,), resident_results=(0, 1)), model)
    results = executable.run([executable.put(x)])
    x.zero_()
    assert_close([executable.get(result) for result in results], [torch.ones(2, 3)] * 2)
