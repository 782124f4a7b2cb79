"""A small MLP's call in this checkout and in another, side by side. Each has a process, and they take turns.

python tests/benchmarks/call_path.py OTHER_CHECKOUT
"""

import os
import statistics
import subprocess
import sys
import time
from pathlib import Path

ROUNDS, CALLS = 150, 500


def serve():
    import engines
    import torch

    import hal

    model, (x,) = engines.load("mlp", 1)
    fast = hal.compile(model, inputs=x)
    with torch.no_grad():
        for _ in sys.stdin:
            started = time.perf_counter()
            for _ in range(CALLS):
                fast(x)
            print((time.perf_counter() - started) / CALLS * 1e6, flush=True)


def start(checkout):
    path = os.pathsep.join(map(str, [checkout, *checkout.glob("plugins/*")]))
    options = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True, "bufsize": 1}
    return subprocess.Popen([sys.executable, __file__, "--serve"], env={**os.environ, "PYTHONPATH": path}, **options)


def burst(process):
    time.sleep(0.02)
    print(file=process.stdin)
    return float(process.stdout.readline())


def main(other):
    with start(Path(__file__).parents[2].resolve()) as mine, start(Path(other).resolve()) as theirs:
        burst(mine), burst(theirs)
        pairs = [(burst(mine), burst(theirs)) for _ in range(ROUNDS)]
    here, there = map(statistics.median, zip(*pairs))
    ratio = statistics.median(a / b for a, b in pairs)
    print(f"here {here:.1f} us, there {there:.1f} us; the median ratio of {ROUNDS} pairs of bursts is {ratio:.3f}")


if __name__ == "__main__":
    serve() if sys.argv[1] == "--serve" else main(sys.argv[1])
