"""hal beside eager PyTorch, Inductor, ONNX Runtime and OpenVINO. It needs the extra `bench`.

    python tests/benchmarks/peers.py [--batch N ...] [--chart FILE.svg] [MODEL_ID ...]

Each row has a fresh process, in which the engines take turns.
"""

import argparse
import json
import statistics
import sys

import engines
import torch
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.utils.flop_counter import FlopCounterMode

import hal
from hal.bench.timing import interleaved

PEERS = ["eager", "Inductor", "ONNX Runtime", "OpenVINO"]
ROUNDS = {1: 20, 8: 7}
SQUARE = 1024


def measure(name, batch):
    model, inputs = engines.load(name, int(batch))
    runs = {
        "eager": engines.eager(model, inputs),
        "Inductor": engines.inductor(model, inputs),
        **engines.onnx_engines(model, inputs),
        "mhlo": engines.through_hal(model, inputs),
        "mhlo bfloat16": engines.through_hal(model, inputs, precision="bfloat16"),
    }
    if any(device.backend == "ort" for device in hal.devices()):
        runs["ort"] = engines.through_hal(model, inputs, backend="ort")
    expected = model(*inputs)
    for engine, run in runs.items():
        error = (torch.as_tensor(run()) - expected).abs().max() / expected.abs().max()
        assert error < (0.1 if "bfloat16" in engine else 1e-4), f"{engine} is off by {error:.2g}"
    square = torch.nn.Linear(SQUARE, SQUARE, bias=False).eval(), (torch.randn(SQUARE, SQUARE),)
    products = {"product/torch": engines.eager(*square), "product/xla": engines.through_hal(*square)}
    products.update({f"product/{engine}": run for engine, run in engines.onnx_engines(*square).items()})
    samples = interleaved({**runs, **products}, ROUNDS.get(int(batch), 7))
    seconds = {engine: statistics.median(times) for engine, times in samples.items()}
    with sdpa_kernel(SDPBackend.MATH), FlopCounterMode(display=False) as counter:
        model.requires_grad_(False)(*inputs)
    ceiling = 2 * SQUARE**3 / min(map(seconds.pop, products))
    share = counter.get_total_flops() / seconds["mhlo"] / ceiling
    return {"seconds": seconds, "ceiling": ceiling, "share": share}


def against_best(seconds):
    return seconds["mhlo"] / min(seconds[peer] for peer in PEERS)


def summarize(rows):
    for batch in dict.fromkeys(batch for name, batch in rows if name != engines.MLP):
        own = [row["seconds"] for (name, size), row in rows.items() if size == batch and name != engines.MLP]
        ratios = {
            "mhlo / fastest peer": map(against_best, own),
            "mhlo / eager": (each["mhlo"] / each["eager"] for each in own),
            "float32 / bfloat16": (each["mhlo"] / each["mhlo bfloat16"] for each in own),
            "ort / ONNX Runtime": (each["ort"] / each["ONNX Runtime"] for each in own if "ort" in each),
        }
        for label, values in ((label, list(values)) for label, values in ratios.items()):
            if values:
                mean = statistics.geometric_mean(values)
                print(f"batch {batch}, {label}: geometric mean {mean:.2f}, {min(values):.2f} to {max(values):.2f}")
    print(f"ceiling: {statistics.median(row['ceiling'] for row in rows.values()) / 1e9:.0f} GFLOP/s")


def draw(rows, file):
    import matplotlib.pyplot as plot

    first = {name: row["seconds"] for (name, batch), row in rows.items() if batch == 1 and name != engines.MLP}
    colours = {"Inductor": "#c8c8c8", "ONNX Runtime": "#969696", "OpenVINO": "#5f5f5f", "mhlo": "#1f6fd0"}
    plot.rcParams["svg.fonttype"] = "none"
    figure, axes = plot.subplots(figsize=(8, 3), layout="constrained")
    for place, (engine, colour) in enumerate(colours.items()):
        speedups = [seconds["eager"] / seconds[engine] for seconds in first.values()]
        axes.bar([index + place / 5 - 0.3 for index in range(len(first))], speedups, 0.18, label=engine, color=colour)
    axes.axhline(1, color="black", linewidth=0.6)
    axes.set_xticks(range(len(first)), map(engines.short, first))
    axes.set_ylabel("speed-up over eager, batch 1")
    axes.spines[["top", "right"]].set_visible(False)
    figure.legend(loc="outside upper center", ncols=4, frameon=False)
    figure.savefig(file, metadata={"Date": None, "Creator": None})


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("models", nargs="*", default=[*engines.MODELS, engines.MLP])
    parser.add_argument("--batch", type=int, action="append")
    parser.add_argument("--chart")
    flags, rows = parser.parse_args(), {}
    for batch in flags.batch or [1, 8]:
        for name in (name for name in flags.models if name != engines.MLP or batch == 1):
            row = rows[name, batch] = engines.in_fresh_process(__file__, name, batch)
            if len(rows) == 1:
                engines.print_header("Model", "Batch", *row["seconds"], "mhlo / fastest peer", "Share of ceiling")
            times = (f"{seconds * 1e3:.{3 if seconds < 1 else 4}g}" for seconds in row["seconds"].values())
            ratio = f"{against_best(row['seconds']):.2f}"
            engines.print_row(engines.short(name), batch, *times, ratio, f"{row['share']:.0%}")
    summarize(rows)
    if flags.chart:
        draw(rows, flags.chart)


if __name__ == "__main__":
    with torch.no_grad():
        print(json.dumps(measure(*sys.argv[2:]))) if sys.argv[1:2] == ["--one"] else main()
