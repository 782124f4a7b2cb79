"""A compiled model travels to spawned workers as a pickle, and does not compile again there."""

import multiprocessing

import torch

import hal
import hal.demo


def start(model):
    global fast
    fast = model


def classify(ids):
    return fast(ids), fast.report.compilations


if __name__ == "__main__":
    model, (example,) = hal.demo.transformer()
    batches = [torch.randint_like(example, 1000) for _ in range(8)]
    with multiprocessing.get_context("spawn").Pool(2, start, [hal.compile(model, inputs=example)]) as pool:
        for ids, (logits, compilations) in zip(batches, pool.map(classify, batches)):
            torch.testing.assert_close(logits, model(ids), rtol=1e-4, atol=1e-4)
            assert compilations == 0
    print(f"{len(batches)} batches were classified in workers")
