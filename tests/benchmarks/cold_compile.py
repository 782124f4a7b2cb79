"""Cold compile time beside torch.compile, peak memory, and latency beside eager.

    python tests/benchmarks/cold_compile.py [MODEL_ID ...]

Each measurement has a fresh process and an empty cache.
"""

import json
import os
import statistics
import subprocess
import sys
import tempfile
import threading
import time
from pathlib import Path

sys.path.insert(0, str(Path(__file__).parents[1]))

from support.hub import IMAGE_MODELS, TEXT_MODELS

ROUNDS = 15


class PeakMemory(threading.Thread):
    """Samples the resident memory of this process, alone and with its children."""

    def __init__(self):
        import psutil

        super().__init__(daemon=True)
        self.psutil = psutil
        self.base = psutil.Process().memory_info().rss
        self.peak = 0
        self.done = threading.Event()

    def run(self):
        me = self.psutil.Process()
        while not self.done.wait(0.02):
            try:
                children = [child for child in me.children(True) if child.cmdline() != me.cmdline()]
                self.peak = max(self.peak, sum(process.memory_info().rss for process in [me, *children]) - self.base)
            except self.psutil.Error:
                continue


def measure(name, engine):
    import torch
    import transformers

    import hal
    from hal.cli.huggingface import load_pretrained
    from hal.model.examples import example_arguments

    # Imports count neither as memory nor as compile time, for either engine.
    getattr(transformers, transformers.AutoConfig.from_pretrained(name).architectures[0])
    __import__("torch._inductor.compile_fx" if engine == "inductor" else "hal_mhlo.compiling")
    hal.devices()
    memory = PeakMemory()
    memory.start()
    model, specs = load_pretrained(name, trust=False)
    inputs = example_arguments(specs, model, 1)[1]
    with torch.no_grad():
        started = time.perf_counter()
        compiled = torch.compile(model) if engine == "inductor" else hal.compile(model, inputs=inputs)
        compiled(**inputs)
        result = {"seconds": time.perf_counter() - started}
        memory.done.set()
        memory.join()
        times = {"eager": [], "compiled": []}
        for _ in range(ROUNDS if engine == "hal" else 1):
            for label, run in (("eager", model), ("compiled", compiled)):
                time.sleep(0.05)  # Lets the other engine's threads stop spinning.
                run(**inputs)
                started = time.perf_counter()
                run(**inputs)
                times[label].append(time.perf_counter() - started)
    weights = sum(tensor.nbytes for tensor in model.parameters())
    return {
        **result,
        **{k: statistics.median(v) for k, v in times.items()},
        "peak": memory.peak,
        "weights": weights,
    }


def in_fresh_process(name, engine):
    with tempfile.TemporaryDirectory() as cache:
        environment = {**os.environ, "TORCHINDUCTOR_CACHE_DIR": cache, "HAL_CACHE_DIR": cache}
        printed = subprocess.check_output([sys.executable, __file__, "--one", name, engine], env=environment)
    return json.loads(printed.splitlines()[-1])


def main(names):
    print("| Model | hal, s | torch.compile, s | Peak, MB | 2.5x weights + 300, MB | Eager, ms | hal, ms |")
    print("|---|---|---|---|---|---|---|")
    for name in names:
        ours, theirs = in_fresh_process(name, "hal"), in_fresh_process(name, "inductor")
        print(
            f"| {name.split('/')[-1]} | {ours['seconds']:.1f} | {theirs['seconds']:.1f} | {ours['peak'] / 1e6:.0f}"
            f" | {2.5 * ours['weights'] / 1e6 + 300:.0f} | {ours['eager'] * 1e3:.0f} | {ours['compiled'] * 1e3:.0f} |",
            flush=True,
        )


if __name__ == "__main__":
    if sys.argv[1:2] == ["--one"]:
        print(json.dumps(measure(*sys.argv[2:])))
    else:
        main(sys.argv[1:] or TEXT_MODELS + IMAGE_MODELS)
