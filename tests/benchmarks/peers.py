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

import hal
from hal.bench.timing import interleaved

PEERS = ["eager", "Inductor", "ONNX Runtime", "OpenVINO"]
INT8 = ["mhlo int8", "ONNX Runtime int8"]
ROUNDS = {1: 20, 8: 7}


def flat(results):
    return [torch.as_tensor(each) for each in (results if isinstance(results, (tuple, list)) else [results])]


def measure(name, batch):
    model, inputs = engines.load(name, int(batch))
    with_int8 = batch == "1" and name != engines.MLP
    runs = {
        "eager": engines.eager(model, inputs),
        "Inductor": engines.inductor(model, inputs),
        **engines.onnx_engines(model, inputs, with_int8),
        "mhlo": engines.through_hal(model, inputs),
    }
    if with_int8:
        runs["mhlo int8"] = engines.through_hal(model, inputs, quantize="int8")
    if batch == "1" and any(device.backend == "ort" for device in hal.devices()):
        runs["ort"] = engines.through_hal(model, inputs, backend="ort")
    expected, errors = flat(model(*inputs)), {}
    for engine, run in runs.items():
        pairs = list(zip(flat(run()), expected, strict=True))
        errors[engine] = max(((got - want).norm() / want.norm()).item() for got, want in pairs)
        assert engine in INT8 or errors[engine] < 1e-4, f"{engine} is off by {errors[engine]:.2g}"
    samples = interleaved(runs, ROUNDS.get(int(batch), 7))
    return {"seconds": {engine: statistics.median(times) for engine, times in samples.items()}, "errors": errors}


def against_best(seconds):
    return seconds["mhlo"] / min(seconds[peer] for peer in PEERS)


def summarize(rows):
    for batch in dict.fromkeys(batch for name, batch in rows if name != engines.MLP):
        own = [row["seconds"] for (name, size), row in rows.items() if size == batch and name != engines.MLP]
        ratios = {
            "mhlo / fastest peer": map(against_best, own),
            "mhlo / eager": (each["mhlo"] / each["eager"] for each in own),
            "int8 / float32": (each["mhlo int8"] / each["mhlo"] for each in own if "mhlo int8" in each),
            "ort / ONNX Runtime": (each["ort"] / each["ONNX Runtime"] for each in own if "ort" in each),
        }
        for label, values in ((label, list(values)) for label, values in ratios.items()):
            if values:
                mean = statistics.geometric_mean(values)
                print(f"batch {batch}, {label}: geometric mean {mean:.2f}, {min(values):.2f} to {max(values):.2f}")


def print_int8(rows):
    engines.print_header("Model", "mhlo", "mhlo int8", "Ratio", "Error", "ONNX Runtime int8", "Its error")
    for (name, _), row in rows.items():
        if "mhlo int8" in row["seconds"]:
            whole, own, other = (row["seconds"][engine] for engine in ("mhlo", *INT8))
            errors = [f"{row['errors'][engine]:.1%}" for engine in INT8]
            engines.print_row(
                engines.short(name), ms(whole), ms(own), f"{own / whole:.2f}", errors[0], ms(other), errors[1]
            )


def ms(seconds):
    return "" if seconds is None else f"{seconds * 1e3:.{3 if seconds < 1 else 4}g}"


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
    columns = [*PEERS, "mhlo", "ort"]
    engines.print_header("Model", "Batch", *columns, "mhlo / fastest peer")
    for batch in flags.batch or [1, 8]:
        for name in (name for name in flags.models if name != engines.MLP or batch == 1):
            row = rows[name, batch] = engines.in_fresh_process(__file__, name, batch)
            times = map(ms, map(row["seconds"].get, columns))
            engines.print_row(engines.short(name), batch, *times, f"{against_best(row['seconds']):.2f}")
    summarize(rows)
    print_int8(rows)
    if flags.chart:
        draw(rows, flags.chart)


if __name__ == "__main__":
    with torch.no_grad():
        print(json.dumps(measure(*sys.argv[2:]))) if sys.argv[1:2] == ["--one"] else main()
