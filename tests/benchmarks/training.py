"""A training step of a MiniLM classifier, beside eager PyTorch and Inductor: its time, and the memory of 500 steps.

    python tests/benchmarks/training.py [time|memory]

The batch is 8 texts of 64 tokens, the optimizer AdamW, and dropout is on. For time, the engines take turns in one
process. For memory, each has a fresh one.
"""

import json
import os
import statistics
import sys
import tempfile
import time

import engines
import psutil
import torch
import transformers

import hal
from hal.bench.timing import interleaved

ROUNDS, STEPS, WARM_UP = 20, 500, 20
ENGINES = ["eager", "Inductor", "gradients=True", "training=True", "training=True, sync_weights=False"]


def stepper(engine):
    """A function that takes one step, and the seconds until the first one was done."""
    torch.manual_seed(0)
    model = transformers.AutoModelForSequenceClassification.from_pretrained(engines.MODELS[0]).train()
    optimizer = torch.optim.AdamW(model.parameters(), lr=2e-5)
    mask = (torch.arange(64) < torch.randint(32, 65, (8, 1))).long()
    started = time.perf_counter()
    if engine.startswith("training"):
        forward = hal.compile(model, training=True, optimizer=optimizer, sync_weights="," not in engine, cache=False)
    elif engine.startswith("gradients"):
        forward = hal.compile(model, gradients=True, cache=False)
    else:
        forward = torch.compile(model, dynamic=False) if engine == "Inductor" else model

    def step():
        ids = torch.randint(model.config.vocab_size, mask.shape)
        loss = forward(input_ids=ids, attention_mask=mask, labels=ids[:, 0] % 2).loss
        if not engine.startswith("training"):
            loss.backward()
            optimizer.step()
            optimizer.zero_grad()
        return loss.item()

    step()
    return step, time.perf_counter() - started


def measure_time():
    with tempfile.TemporaryDirectory() as os.environ["TORCHINDUCTOR_CACHE_DIR"]:
        steps, first = zip(*map(stepper, ENGINES))
    medians = list(map(statistics.median, interleaved(dict(zip(ENGINES, steps)), ROUNDS).values()))
    engines.print_header("Engine", "Step, ms", "Over eager", "First step, s")
    for name, median, seconds in zip(ENGINES, medians, first):
        engines.print_row(name, f"{median * 1e3:.0f}", f"{median / medians[0]:.2f}", f"{seconds:.1f}")


def resident_megabytes(engine):
    """After each step; and the most that the process ever had, compilation included."""
    step, sizes = stepper(engine)[0], []
    for _ in range(STEPS):
        step()
        sizes.append(psutil.Process().memory_info().rss / 1e6)
    return sizes, engines.peak_bytes() / 1e6


def measure_memory():
    engines.print_header("Engine", "Steps 21 to 120, MB", "Steps 401 to 500, MB", "Peak, MB")
    for name in (name for name in ENGINES if name != "Inductor"):
        sizes, peak = engines.in_fresh_process(__file__, name)
        early, late = (statistics.median(each) for each in (sizes[WARM_UP : WARM_UP + 100], sizes[-100:]))
        engines.print_row(name, *map(round, (early, late, peak)))


if __name__ == "__main__":
    if sys.argv[1:2] == ["--one"]:
        print(json.dumps(resident_megabytes(sys.argv[2])))
    else:
        for part in sys.argv[1:] or ["time", "memory"]:
            {"time": measure_time, "memory": measure_memory}[part]()
