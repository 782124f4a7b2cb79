"""Cold compile time beside torch.compile, and peak memory; also at ten times the layers.

    python tests/benchmarks/cold_compile.py [MODEL_ID ...]

Each measurement has a fresh process and an empty cache.
"""

import json
import sys
import threading
import time

import engines
import psutil
import torch
import transformers
from engines import DEPTHS

import hal


class PeakMemory(threading.Thread):
    """Samples the resident memory of this process, alone and with its children."""

    def __init__(self):
        super().__init__(daemon=True)
        self.base = psutil.Process().memory_info().rss
        self.peak = 0
        self.done = threading.Event()

    def run(self):
        me = psutil.Process()
        while not self.done.wait(0.02):
            try:
                children = [child for child in me.children(True) if child.cmdline() != me.cmdline()]
                self.peak = max(self.peak, sum(process.memory_info().rss for process in [me, *children]) - self.base)
            except psutil.Error:
                continue


def load(name):
    """The model, and its keyword inputs."""
    if name not in DEPTHS:
        model = engines.pretrained(name)
        return model, engines.examples(engines.input_specs(model), model)
    sizes = {"hidden_size": 256, "num_attention_heads": 4, "intermediate_size": 1024, "vocab_size": 1000}
    config = transformers.BertConfig(num_hidden_layers=int(name.split()[0]), **sizes)
    model = transformers.BertModel(config).eval()
    return model, engines.examples({"input_ids": "int64[1,128]"}, model)


def import_tools(name, engine):
    """Imports count neither as memory nor as compile time, for either engine."""
    architecture = "BertModel" if name in DEPTHS else transformers.AutoConfig.from_pretrained(name).architectures[0]
    getattr(transformers, architecture)
    __import__("torch._inductor.compile_fx" if engine == "inductor" else "hal_mhlo.compiling")
    hal.devices()


def measure(name, engine):
    import_tools(name, engine)
    memory = PeakMemory()
    memory.start()
    model, inputs = load(name)
    with torch.no_grad():
        started = time.perf_counter()
        compiled = torch.compile(model) if engine == "inductor" else hal.compile(model, inputs=inputs)
        compiled(**inputs)
        seconds = time.perf_counter() - started
    memory.done.set()
    memory.join()
    return {"seconds": seconds, "peak": memory.peak, "weights": sum(tensor.nbytes for tensor in model.parameters())}


def main(names):
    engines.print_header("Model", "hal, s", "torch.compile, s", "Weights, MB", "hal's peak, MB")
    for name in names:
        ours, theirs = (engines.in_fresh_process(__file__, name, engine) for engine in ("hal", "inductor"))
        seconds = (f"{each['seconds']:.1f}" for each in (ours, theirs))
        engines.print_row(engines.short(name), *seconds, round(ours["weights"] / 1e6), round(ours["peak"] / 1e6))


if __name__ == "__main__":
    if sys.argv[1:2] == ["--one"]:
        print(json.dumps(measure(*sys.argv[2:])))
    else:
        main(sys.argv[1:] or engines.MODELS + DEPTHS)
