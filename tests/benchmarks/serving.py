"""What a server sees: load time, memory under threads and over many lengths, and a model past 2 GB.

python tests/benchmarks/serving.py [load] [threads] [lengths] [large]
"""

import json
import sys
import tempfile
import time
from concurrent.futures import ThreadPoolExecutor

import engines
import psutil
import torch
from torch import nn
from torch.testing import assert_close

import hal
import hal.demo

IDS = torch.arange(1000, 1128).view(1, 128)


def megabytes():
    return psutil.Process().memory_info().rss / 1e6


def one(step, path):
    """Seconds to compile or to load DistilBERT and call it once, imports aside."""
    __import__("hal_mhlo.compiling"), __import__("hal_mhlo.runtimes.xla"), hal.load, hal.devices()
    model = engines.pretrained(engines.MODELS[1]) if step == "compile" else None
    if model is None:
        sys.modules["transformers"] = None
    started = time.perf_counter()
    fast = hal.load(path) if model is None else hal.compile(model, inputs={"input_ids": IDS})
    logits = fast(input_ids=IDS).logits
    seconds = time.perf_counter() - started
    if model is not None:
        fast.save(path)
    return seconds, logits.tolist()


def load():
    with tempfile.TemporaryDirectory() as path:
        (cold, expected), (warm, logits) = (engines.in_fresh_process(__file__, s, path) for s in ("compile", "load"))
    assert logits == expected
    print(f"load: {warm:.2f} s, against {cold:.2f} s to compile ({warm / cold:.2f})")


def threads():
    model, (example,) = hal.demo.transformer()
    fast, batches = hal.compile(model, inputs=example), [torch.randint_like(example, 1000) for _ in range(8)]

    def work(ids, count):
        expected = model(ids).detach()
        assert all(torch.allclose(fast(ids), expected, atol=1e-5) for _ in range(count))

    with ThreadPoolExecutor(8) as pool:
        list(pool.map(work, batches, [50] * 8))
        before = megabytes()
        list(pool.map(work, batches, [1250] * 8))
        print(f"threads: {before:.0f} MB after warm-up, {megabytes():.0f} MB after 10,000 calls on 8 threads")


def lengths():
    model = nn.TransformerEncoderLayer(64, 4, 128, batch_first=True).eval()
    fast, seen = hal.compile(model, cache=False), []
    for length in range(1, 201):
        x = torch.randn(1, length, 64)
        assert_close(fast(x), model(x), rtol=1e-4, atol=1e-4)
        seen.append(megabytes())
    print("lengths: " + ", ".join(f"{seen[count - 1]:.0f} MB after {count}" for count in (1, 50, 100, 150, 200)))


def large():
    model, x = nn.Sequential(*[nn.Linear(8192, 8192) for _ in range(9)]).eval(), torch.randn(2, 8192)
    with tempfile.TemporaryDirectory() as path:
        with hal.compile(model, inputs=x, cache=False) as fast:
            fast.save(path)
        assert_close(hal.load(path)(x), model(x), rtol=1e-4, atol=1e-5)
    print(f"large: {sum(weight.nbytes for weight in model.parameters()) / 1e9:.1f} GB compiled, saved and loaded")


if __name__ == "__main__":
    with torch.no_grad():
        if sys.argv[1:2] == ["--one"]:
            print(json.dumps(one(*sys.argv[2:])))
        else:
            for step in (load, threads, lengths, large):
                if step.__name__ in (sys.argv[1:] or [step.__name__]):
                    step()
