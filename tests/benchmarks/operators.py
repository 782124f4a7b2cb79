"""Sorting, loops and long attention beside eager; and the time to compile a loop, by its number of steps.

python tests/benchmarks/operators.py
"""

import statistics
import time

import torch
from torch import nn
from torch.nn import functional as F

import hal
from hal.conformance.case import Function

SECONDS = 8
STEPS = (50, 500)


class Scan(nn.Module):
    def __init__(self):
        super().__init__()
        self.layer = nn.Linear(32, 32)

    def forward(self, x):
        from torch._higher_order_ops import scan

        return scan(lambda state, item: (self.layer(state + item).tanh(), state * 2), torch.zeros(1, 32), x)


def causal(query, key, value):
    return F.scaled_dot_product_attention(query, key, value, is_causal=True)


CALLS = {
    "Sorting 50,000 values": (Function(torch.sort), [(50_000,)]),
    "The top 50 of them": (Function(lambda x: x.topk(50)), [(50_000,)]),
    "LSTM, 500 steps, 32 wide": (nn.LSTM(32, 32), [(500, 1, 32)]),
    "LSTM, 500 steps, 256 wide": (nn.LSTM(256, 256), [(500, 1, 256)]),
    "LSTM, 500 steps, 256 wide, batch 8": (nn.LSTM(256, 256), [(500, 8, 256)]),
    "Causal attention, 12 heads, 4,096 tokens": (Function(causal), [(1, 12, 4096, 64)] * 3),
}
LOOPS = {"LSTM": lambda: nn.LSTM(32, 32), "GRU": lambda: nn.GRU(32, 32), "`scan`": Scan}


def seconds(work, *arguments, **options):
    start = time.perf_counter()
    work(*arguments, **options)
    return time.perf_counter() - start


def calls():
    print("| Call | eager, ms | `mhlo`, ms | Ratio |\n|---|---|---|---|")
    for name, (model, shapes) in CALLS.items():
        inputs = tuple(map(torch.randn, shapes))
        engines = (model.eval(), hal.compile(model, inputs=inputs))
        times, end = ([], []), time.perf_counter() + SECONDS
        while time.perf_counter() < end:
            for engine, own in zip(engines, times):
                time.sleep(0.05)  # The other engine's threads spin for a while after its call.
                own += [seconds(engine, *inputs) for _ in range(4)][1:]
        eager, compiled = map(statistics.median, times)
        print(f"| {name} | {eager * 1e3:.3g} | {compiled * 1e3:.3g} | {compiled / eager:.2f} |", flush=True)


def compilations():
    print(f"\n| Compiling | {STEPS[0]} steps, s | {STEPS[1]} steps, s | Ratio |\n|---|---|---|---|")
    for name, make in LOOPS.items():
        rounds = [
            [seconds(hal.compile, make().eval(), inputs=torch.randn(steps, 1, 32), cache=False) for steps in STEPS]
            for _ in range(5)
        ]
        short, long = map(statistics.median, zip(*rounds))
        print(f"| {name} | {short:.2f} | {long:.2f} | {long / short:.2f} |", flush=True)


if __name__ == "__main__":
    torch.manual_seed(0)
    with torch.no_grad():
        calls()
        compilations()
