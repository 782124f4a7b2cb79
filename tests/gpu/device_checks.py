"""What only a GPU can show. Each check takes PyTorch's device, which may be the CPU for a rehearsal."""

import copy
import functools
import itertools
import platform
import subprocess
import sys
import tempfile
import traceback
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import torch
import transformers
from torch import nn
from torch.testing import assert_close

import hal
from gpu.attention_masks import attention_inputs, every_mask, exact_attention
from hal.conformance.case import expect
from support.models import Function

IMAGES = (8, 3, 32, 32)
XLA = "stablehlo-xla"


class NotRun(Exception):
    """The check is not for this machine, which is no pass."""


class Vision(nn.Module):
    """Its convolutions are wide enough that TF32 shows."""

    def __init__(self):
        super().__init__()
        self.stem = nn.Sequential(nn.Conv2d(3, 64, 3, 2, 1), nn.BatchNorm2d(64), nn.ReLU(), nn.Conv2d(64, 64, 3, 2, 1))
        self.layer = nn.TransformerEncoderLayer(64, 4, 256, batch_first=True)

    def forward(self, images):
        features = self.stem(images)
        return features, self.layer(features.flatten(2).transpose(1, 2))


class Running(nn.Module):
    def __init__(self):
        super().__init__()
        self.register_buffer("total", torch.zeros(64))

    def forward(self, x, keep):
        self.total += x * keep
        return self.total * 2, ~keep


class Regression(nn.Module):
    def __init__(self):
        super().__init__()
        self.layers = nn.Sequential(nn.Linear(64, 64), nn.Tanh(), nn.Dropout(), nn.Linear(64, 64))

    def forward(self, x):
        return nn.functional.mse_loss(self.layers(x), x)


def on(gpu, backend="mhlo", **settings):
    return {"backend": backend, "device": gpu.type, **settings}


def only_on_cuda(gpu):
    if gpu.type != "cuda":
        raise NotRun("it is for CUDA")


def compiles(gpu, backend):
    """From a model on the CPU, whose eager run knows no TF32, and from one on the GPU in each dtype."""
    model, images = Vision().eval(), torch.randn(IMAGES)
    assert hal.compile(model, on(gpu, backend), inputs=images).report.verified
    for dtype in (torch.float16, torch.bfloat16) if backend != "ort" else ():
        report = hal.compile(copy.deepcopy(model).to(gpu, dtype), on(gpu, backend), inputs=images.to(gpu, dtype)).report
        assert report.verified and not report.rejected_routes, report
    fast = hal.compile(copy.deepcopy(model).to(gpu), on(gpu, backend), inputs=images.to(gpu))
    assert_in_stream_order(fast, model, gpu)
    with tempfile.TemporaryDirectory() as scratch:
        fast.save(Path(scratch, "saved"))
        results = hal.load(Path(scratch, "saved"))(images.to(gpu))
        assert all(result.device == gpu for result in results)
        expect(on_the_host(results), model(images))
        expect(hal.load(Path(scratch, "saved"), device="cpu")(images), model(images))


def loads_code_for_a_target(gpu, runtime):
    model = Vision().eval()
    target = "cuda:sm_{}{}".format(*torch.cuda.get_device_capability(gpu)) if gpu.type == "cuda" else platform.machine()
    with tempfile.TemporaryDirectory() as scratch:
        made = hal.compile(model, inputs=torch.randn(IMAGES), target=target, options={"runtime": runtime})
        made.save(Path(scratch, "saved"))
        fast = hal.load(Path(scratch, "saved"))
        assert fast.report.verified, fast.report.reason
        assert_in_stream_order(fast, model, gpu)


def carries_state(gpu, runtime):
    model = Running().eval()
    fast = hal.compile(copy.deepcopy(model).to(gpu), on(gpu, options={"runtime": runtime}))
    for _ in range(3):
        x, keep = torch.randn(64), torch.rand(64) > 0.5
        results = fast(x.to(gpu), keep.to(gpu))
        assert all(result.device == gpu for result in results)
        expect(on_the_host(results), model(x, keep))


def attends_with_every_mask(gpu, dtype):
    """On a GPU this is cuDNN's own code. The route is named, so that the plain form cannot take over."""
    inputs = attention_inputs(getattr(torch, dtype), features=64)
    there = tuple(x.to(gpu) for x in inputs)
    fast = hal.compile(Function(every_mask), on(gpu, route=XLA, verify=False), inputs=there)
    assert_close({name: x.cpu() for name, x in fast(*there).items()}, exact_attention(inputs), rtol=0.03, atol=0.03)
    assert gpu.type != "cuda" or "__cudnn$" in fast.ir("xla")


def small_llama(gpu, dtype):
    sizes = {"hidden_size": 256, "intermediate_size": 256, "num_attention_heads": 4, "num_key_value_heads": 2}
    config = transformers.LlamaConfig(vocab_size=99, num_hidden_layers=2, eos_token_id=None, pad_token_id=0, **sizes)
    ids = torch.randint(3, 99, (2, 32), device=gpu)
    mask = (torch.arange(32) >= torch.tensor([[5], [0]])).long().to(gpu)
    return transformers.LlamaForCausalLM(config).to(gpu, getattr(torch, dtype)), {
        "input_ids": ids,
        "attention_mask": mask,
    }


def trains_through_attention(gpu, dtype):
    model, inputs = small_llama(gpu, dtype)
    fast = hal.compile(model.train(), on(gpu, route=XLA, gradients=True))
    with torch.enable_grad():
        fast(**inputs, labels=inputs["input_ids"], use_cache=False).loss.backward()
    assert fast.report.verified and (gpu.type != "cuda" or "__cudnn$" in fast.ir("xla"))
    return f"gradients within {fast.report.gradient_error:.2g}"


def generates(gpu, dtype):
    """In 16 bits rounding may change a token, so the logits are compared with eager's for the same tokens."""
    model, inputs = small_llama(gpu, dtype)
    settings = {"max_new_tokens": 8, "do_sample": False, "output_logits": True, "return_dict_in_generate": True}
    ours = hal.compile(model.eval(), on(gpu, route=XLA)).generate(**inputs, **settings)
    mask = nn.functional.pad(inputs["attention_mask"], (0, 8), value=1)
    theirs = model(ours.sequences, mask, position_ids=(mask.cumsum(1) - 1).clamp(min=0)).logits[:, -9:-1]
    tolerance = 1e-3 if dtype == "float32" else 0.03
    assert_close(torch.stack(ours.logits, 1), theirs.float(), rtol=0, atol=tolerance)


def serves(gpu, dtype):
    """Each greedy token, from an engine and from `generate`, has eager's highest logit, up to rounding."""
    model = small_llama(gpu, dtype)[0].eval()
    fast, settings = hal.compile(model, on(gpu, route=XLA)), {"max_new_tokens": 8, "eos_token_id": None}
    prompts = [torch.randint(3, 50, (1, length), device=gpu) for length in (40, 3, 9)]
    with hal.Engine(fast, slots=2, max_length=64) as engine:
        ways = [{"do_sample": False}, {"do_sample": True, "top_k": 1}, {"do_sample": False}]
        answers = [*map(list, [engine.submit(ids, **settings, **way) for ids, way in zip(prompts, ways)])]
    answers.append(fast.generate(prompts[0], do_sample=True, top_k=1, **settings)[0, -8:].tolist())
    for ids, answer in zip([*prompts, prompts[0]], answers):
        logits = model(torch.cat([ids, ids.new_tensor([answer])], 1)).logits[0, -9:-1].float()
        tolerance = 1e-3 if dtype == "float32" else 0.03
        assert_close(logits[range(8), answer], logits.amax(1), rtol=0, atol=tolerance)


def rounds_to_tf32_only_if_asked(gpu, backend):
    only_on_cuda(gpu)
    model, x = nn.Linear(512, 512).eval(), torch.randn(512, 512)
    compiled = (hal.compile(copy.deepcopy(model).to(gpu), on(gpu, backend, precision=each)) for each in (None, "tf32"))
    exact, rounded = ((fast(x.to(gpu)).cpu() - model(x)).abs().max() for fast in compiled)
    assert exact < 2e-5 < rounded < 1e-2, (exact, rounded)


def replays_cuda_graphs(gpu, sizes):
    only_on_cuda(gpu)
    model = Vision().eval()
    there = copy.deepcopy(model).to(gpu)
    fast = hal.compile(there, on(gpu, "torch", route="cuda-graphs", dynamic=sizes == "dynamic"))
    batches = [torch.randn(size, *IMAGES[1:]) for size in (8, 3, 8, 3, 8)]
    expect([on_the_host(each) for each in [fast(x.to(gpu)) for x in batches]], [*map(model, batches)])
    for each in (model, there):
        each.stem[0].weight.data = each.stem[0].weight.data * 2
    assert_in_stream_order(fast, model, gpu)


def verifies_when_memory_is_short(gpu, backend):
    """PyTorch may have enough for the model in bfloat16, and too little for a second copy in float32."""
    only_on_cuda(gpu)
    model = nn.Sequential(*(nn.Linear(4096, 4096) for _ in range(32)), Function(lambda x: (x * 4096).sin()))
    model, x = model.to(gpu, torch.bfloat16).eval(), torch.randn(8, 4096).to(gpu, torch.bfloat16)
    torch.cuda.empty_cache()
    torch.cuda.set_per_process_memory_fraction(2.8 * 2**30 / torch.cuda.mem_get_info(gpu)[1], gpu)
    assert hal.compile(model, on(gpu, backend), inputs=x).report.verified
    assert torch.cuda.memory_stats(gpu)["num_ooms"], "the memory did not run out"


def leaves_the_memory(gpu, backend):
    """By default jax would take three quarters of it."""
    only_on_cuda(gpu)
    hal.compile(Vision().eval(), on(gpu, backend), inputs=torch.randn(IMAGES))
    import jax

    pool = jax.devices("cuda")[gpu.index].memory_stats()["pool_bytes"]
    assert pool < 2**31, f"XLA holds {pool / 2**30:.1f} GiB"


def conforms(gpu, backend):
    command = [sys.executable, "-m", "hal", "conformance", "--backend", backend, "--device", gpu.type]
    done = subprocess.run(command, capture_output=True, text=True)
    assert done.returncode == 0, done.stdout[-3000:] or done.stderr[-3000:]


def trains(gpu, backend):
    """Both ways, from a model on the GPU and from one on the CPU."""
    for place, whole in itertools.product((gpu, "cpu"), (False, True)):
        model = Regression().to(place)
        eager, optimizer = copy.deepcopy(model), torch.optim.AdamW(model.parameters())
        own, fields = torch.optim.AdamW(eager.parameters()), {"training": True, "optimizer": optimizer}
        fast = hal.compile(model, fields if whole else {"gradients": True}, backend=backend, device=gpu.type)
        with torch.enable_grad():
            for seed, x in enumerate(torch.randn(5, 8, 64, device=place)):
                for each, stepping in ((fast, None if whole else optimizer), (eager, own)):
                    torch.manual_seed(seed)
                    loss = each(x)
                    if stepping:
                        loss.backward(), stepping.step(), stepping.zero_grad()
        expect(model.state_dict(), eager.state_dict())


def assert_in_stream_order(fast, model, gpu):
    """The input is still being written when the call begins, and is overwritten as soon as it returns."""
    module, images = torch.get_device_module(gpu), torch.randn(IMAGES)
    values, given = images.to(gpu), torch.zeros(IMAGES, device=gpu)
    fast(given)
    module.synchronize()
    with module.stream(module.Stream()):
        if gpu.type == "cuda":
            torch.cuda._sleep(200_000_000)
        results = fast(given.copy_(values))
        given.zero_()
        assert all(result.device == gpu for result in results)
        copies = on_the_host(results)
    expect(copies, model(images))
    with ThreadPoolExecutor(2) as threads:
        batches = [torch.randn(IMAGES) for _ in range(4)]
        expect([*threads.map(lambda x: on_the_host(torch.no_grad()(fast)(x.to(gpu))), batches)], [*map(model, batches)])


def on_the_host(results):
    return tuple(result.cpu() for result in results)


CHECKS = {
    f"{check.__name__} {subject}": functools.partial(check, **{check.__code__.co_varnames[1]: subject})
    for check, subjects in [
        (conforms, "mhlo torch"),
        (compiles, "mhlo torch ort"),
        (trains, "mhlo torch"),
        (replays_cuda_graphs, "fixed dynamic"),
        (serves, "float32 bfloat16"),
        (generates, "float32 bfloat16"),
        (trains_through_attention, "bfloat16"),
        (attends_with_every_mask, "bfloat16 float16"),
        (verifies_when_memory_is_short, "mhlo"),
        (loads_code_for_a_target, "xla iree"),
        (carries_state, "xla iree"),
        (rounds_to_tf32_only_if_asked, "mhlo torch"),
        (leaves_the_memory, "mhlo"),
    ]
    for subject in subjects.split()
}
"""The longest come first."""


def outcome(name, gpu):
    """The verdict, and any details."""
    torch.manual_seed(0)
    try:
        with torch.no_grad():
            return "pass", CHECKS[name](gpu) or ""
    except (NotRun, hal.UnavailableError, hal.BackendNotFoundError) as error:
        return "not run", str(error).splitlines()[0]
    except Exception:
        return "FAIL", traceback.format_exc()
