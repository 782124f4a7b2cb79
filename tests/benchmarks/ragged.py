"""Ragged inputs under dynamic=True: `ragged.py encode`, `predict`, `new-size [BACKEND [FIRST_SHAPE]]` or `memory`."""

import gc
import random
import statistics
import sys
import time
from unittest import mock

import engines
import numpy
import psutil
import torch

import hal
from hal_mhlo.executable import MhloExecutable

ENCODER, RERANKER = "sentence-transformers/all-MiniLM-L6-v2", "cross-encoder/ms-marco-MiniLM-L6-v2"
WORDS = ["the", "cat", "model", "water", "runs", "on", "a", "small", "machine", "and", "gives", "answers"]
LATER_SHAPES = [(1, 9), (2, 24), (3, 60), (1, 200), (4, 16), (4, 50), (8, 90), (16, 30), (32, 200)]


def arithmetic(config, batch, length):
    """The multiplications in a BERT's layers."""
    width = config.hidden_size
    each = 4 * width**2 + 2 * width * config.intermediate_size + 2 * length * width
    return config.num_hidden_layers * batch * length * each


def texts(method):
    from sentence_transformers import CrossEncoder, SentenceTransformer

    model, draw = SentenceTransformer(ENCODER) if method == "encode" else CrossEncoder(RERANKER), random.Random(0)
    waiting = [" ".join(draw.choices(WORDS, k=draw.randint(1, 200))) for _ in range(3000)]
    waiting = waiting if method == "encode" else [("what runs", text) for text in waiting]
    calls = []
    while waiting:
        count = draw.randint(1, 40)
        calls, waiting = [*calls, waiting[:count]], waiting[count:]
    fast, config = hal.compile(model, dynamic=True, cache=False), model[0].model.config
    work, run = {"eager": 0, "hal": 0}, MhloExecutable.run

    def count(engine, ids):
        work[engine] += arithmetic(config, *ids.shape)

    def timed(engine, call):
        started = time.perf_counter()
        return getattr(engine, method)(call), time.perf_counter() - started

    counted = mock.patch.object(MhloExecutable, "run", lambda self, x: (count("hal", x[0]), run(self, x))[1])
    with counted, mock.patch.object(torch.export, "export", wraps=torch.export.export) as export:
        cold = sum(timed(fast, call)[1] for call in calls)
    results, expected, warm, eager = [], [], 0, 0
    work["hal"] = 0  # The programs go on counting.
    for call in calls:  # In turns, as the machine's speed drifts.
        result, seconds = timed(fast, call)
        results, warm = [*results, result], warm + seconds
        with model.register_forward_pre_hook(lambda module, args: count("eager", args[0]["input_ids"])):
            result, seconds = timed(model, call)
        expected, eager = [*expected, result], eager + seconds
    error = max(numpy.abs(got - want).max() for got, want in zip(results, expected))
    print(f"{len(calls)} calls, {export.call_count} export, {fast.report.compilations} compilations, error {error:.1e}")
    print(f"arithmetic {work['hal'] / work['eager']:.3f}x; cold {cold:.0f} s, warm {warm:.1f} s, eager {eager:.1f} s")
    if method == "encode":
        int8 = hal.compile(model, dynamic=True, quantize="int8")
        cosines = numpy.concatenate([(int8.encode(call) * want).sum(1) for call, want in zip(calls[:10], expected)])
        print(f"int8: the least cosine of {len(cosines)} embeddings is {cosines.min():.4f}")


def tokens(batch, length):
    return {"input_ids": torch.randint(1000, 2000, (batch, length)), "attention_mask": torch.ones(batch, length).long()}


def new_size(backend="mhlo", first="1,128"):
    fast, seconds = hal.compile(engines.pretrained(ENCODER), backend=backend, dynamic=True, cache=False), []
    for shape in [tuple(map(int, first.split(","))), *LATER_SHAPES]:
        before, started = fast.report.compilations, time.perf_counter()
        fast(**tokens(*shape))
        ended = time.perf_counter()
        fast(**tokens(*shape))
        seconds.append(2 * ended - started - time.perf_counter())  # Less the call itself.
        compiled = fast.report.compilations - before
        print(f"{shape}: {compiled} compilation, {seconds[-1]:.2f} s, {seconds[-1] / seconds[0]:.2f} of the first")
    print(f"median {statistics.median(seconds[1:]) / seconds[0]:.2f}")


def memory():
    class Sorting(torch.nn.Linear):
        def forward(self, x):
            return super().forward(x).sort(1).values

    sizes = random.Random(0).sample([(batch, length) for batch in range(1, 9) for length in range(1, 129)], 500)
    jobs = {
        "MiniLM, padded": (engines.pretrained(ENCODER), lambda size, number: tokens(*size)),
        "a sort, each size compiled": (Sorting(64, 64).eval(), lambda _, number: {"x": torch.randn(1, number, 64)}),
    }
    for name, (model, inputs) in jobs.items():
        fast, held = hal.compile(model, dynamic=True, cache=False), []
        for number, size in enumerate(sizes, 1):
            fast(**inputs(size, number))
            if number % 100 == 0:
                gc.collect()
                held.append(psutil.Process().memory_info().rss // 2**20)
        print(f"{name}: {fast.report.compilations} compilations; MB after each 100 sizes: {held}")


if __name__ == "__main__":
    job, *arguments = sys.argv[1:]
    {"new-size": new_size, "memory": memory}.get(job, lambda: texts(job))(*arguments)
