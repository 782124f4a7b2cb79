"""What `backend="auto"` chose, timed afresh beside every candidate that was within twice its time.

python tests/benchmarks/auto_choice.py [MODEL_ID ...]
"""

import statistics
import sys

import engines
import torch

import hal
from hal.bench.timing import interleaved


def main(names):
    engines.print_header("Model", "Chosen", "Chosen / best")
    for name in names:
        model, inputs = engines.load(name, 1)
        fast = hal.compile(model, backend="auto", inputs=inputs, cache=False)
        chosen = next(each for each in fast.report.candidates if each.chosen)
        runs = {chosen.name: engines.eager(fast, inputs)}
        for other in fast.report.candidates:
            if other.seconds and other.seconds < 2 * chosen.seconds and not other.chosen:
                config = {"backend": other.backend, "device": other.device, "route": other.route}
                runs[other.name] = engines.through_hal(model, inputs, **config)
        seconds = {engine: statistics.median(times) for engine, times in interleaved(runs, 20).items()}
        engines.print_row(engines.short(name), chosen.name, f"{seconds[chosen.name] / min(seconds.values()):.2f}")


if __name__ == "__main__":
    with torch.no_grad():
        main(sys.argv[1:] or [engines.MLP, *engines.MODELS])
