"""This checkout beside another: calls, decoding, a training step, compiling and loading.

    python tests/benchmarks/call_path.py OTHER_CHECKOUT [ROW ...] [--processes N] [--rounds N]

Each checkout has a process, and the two take turns. ROW is part of a row's name, such as mlp, call or layers; or else
the id of another model to call.
"""

import argparse
import os
import statistics
import subprocess
import sys
import tempfile
import time
from functools import partial
from pathlib import Path
from typing import Callable, NamedTuple

import engines
import torch
from engines import DEPTHS

import hal

TOKENS = 32


class Row(NamedTuple):
    """`prepare` runs in each side's process. It takes that side's folder, and returns a function that gives seconds."""

    prepare: Callable[[Path], Callable[[], float]]
    processes: int = 3
    """A process's luck with its memory moves its times, so each side has several."""
    rounds: int = 10
    is_cold: bool = False
    """Whether each process has an empty cache, and is timed once, with no warming up."""


def burst(action, count=1):
    """Seconds for one of `count` runs. A burst of several begins with one more, to fill the CPU's caches."""
    if count > 1:
        action()
    started = time.perf_counter()
    for _ in range(count):
        action()
    return (time.perf_counter() - started) / count


def call(name, folder):
    torch.set_grad_enabled(False)
    model, inputs = engines.load(name, 1)
    fast = hal.compile(model, inputs=inputs)
    assert fast.report.verified
    return partial(burst, partial(fast, *inputs), 5000 if name == engines.MLP else 5)


def decode(folder):
    """For one token, of a generation from a prompt of one."""
    import generation

    fast = hal.compile(generation.load())
    generate = partial(fast.generate, torch.tensor([[1]]), max_new_tokens=TOKENS, do_sample=False, eos_token_id=None)
    assert generate().shape == (1, 1 + TOKENS) and fast.report.verified
    return lambda: burst(generate) / TOKENS


def train(folder):
    import training

    return partial(burst, training.stepper("training=True")[0], 2)


def compile_cold(name, folder):
    """Up to the end of the first call. A deep model's artifact is kept for `load`."""
    import cold_compile

    torch.set_grad_enabled(False)
    cold_compile.import_tools(name, "hal")
    model, inputs = cold_compile.load(name)

    def measure():
        started = time.perf_counter()
        fast = hal.compile(model, inputs=inputs)
        fast(**inputs)
        seconds = time.perf_counter() - started
        if name in DEPTHS:
            fast.save(folder / name)
        return seconds

    return measure


def load(name, folder):
    """Up to the end of the first call, in a process that has loaded before: imports would hide how the time grows."""
    if not (folder / name).exists():
        compile_cold(name, folder)()
    ids = torch.zeros(1, 128, dtype=torch.int64)
    return partial(burst, lambda: hal.load(folder / name)(input_ids=ids))


ROWS = {
    **{f"call {engines.short(name)}": Row(partial(call, name)) for name in (engines.MLP, *engines.MODELS)},
    "decode a token": Row(decode, processes=2),
    "train a step": Row(train, processes=2),
    "compile all-MiniLM": Row(partial(compile_cold, engines.MODELS[0]), processes=7, is_cold=True),
    **{f"compile {name}": Row(partial(compile_cold, name), processes=5, is_cold=True) for name in DEPTHS},
    **{f"load {name}": Row(partial(load, name), processes=1, rounds=3) for name in DEPTHS},
}


def row_named(name):
    return ROWS.get(name) or Row(partial(call, name))


def serve(name, folder, checkout):
    """One side: once it is ready it prints 0, and then a measurement for each line of input."""
    assert Path(hal.__file__).parents[1] == Path(checkout), f"{checkout} is not a checkout of hal"
    answers = os.fdopen(os.dup(1), "w", buffering=1)
    os.dup2(2, 1)
    measure = row_named(name).prepare(Path(folder))
    print(0, file=answers)
    for _ in sys.stdin:
        print(measure(), file=answers)


def start(name, checkout, folder):
    path = os.pathsep.join(map(str, [checkout, *checkout.glob("plugins/*")]))
    cache = tempfile.mkdtemp(dir=folder) if row_named(name).is_cold else str(folder / "cache")
    environment = {**os.environ, "PYTHONPATH": path, "HAL_CACHE_DIR": cache}
    command = [sys.executable, __file__, "--serve", name, folder, checkout]
    return subprocess.Popen(command, env=environment, stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True)


def ask(process):
    time.sleep(0.02)  # The other side's threads stop spinning.
    print(file=process.stdin, flush=True)
    return float(process.stdout.readline())


def pairs_of(name, sides, rounds):
    """Seconds here and there, for each round of one pair of processes."""
    with start(name, *sides[0]) as mine, start(name, *sides[1]) as theirs:
        if not (mine.stdout.readline() and theirs.stdout.readline()):
            sys.exit(f"{name} failed")
        if row_named(name).is_cold:
            return [(ask(mine), ask(theirs))]
        return [(ask(mine), ask(theirs)) for _ in range(1 + rounds)][1:]


def main(options, folder):
    checkouts = Path(__file__).resolve().parents[2], options.other.resolve()
    sides = [(checkout, Path(tempfile.mkdtemp(dir=folder))) for checkout in checkouts]
    names = [name for part in options.rows for name in [name for name in ROWS if part in name] or [part]]
    engines.print_header("Row", "Here, ms", "There, ms", "Median ratio")
    medians = {}
    for name in dict.fromkeys(names or ROWS):
        row = row_named(name)
        processes, rounds = options.processes or row.processes, options.rounds or row.rounds
        pairs = [pair for _ in range(processes) for pair in pairs_of(name, sides, rounds)]
        medians[name] = [statistics.median(side) for side in zip(*pairs)]
        times = [f"{seconds * 1e3:.5g}" for seconds in medians[name]]
        engines.print_row(name, *times, f"{statistics.median(here / there for here, there in pairs):.3f}")
    for verb in ("compile", "load"):
        shallow, deep = (medians.get(f"{verb} {name}") for name in DEPTHS)
        if shallow and deep:
            here, there = deep[0] / shallow[0], deep[1] / shallow[1]
            print(f"Ten times the layers {verb} in {here:.1f} times the time here, and {there:.1f} there.")


if __name__ == "__main__":
    if sys.argv[1:2] == ["--serve"]:
        serve(*sys.argv[2:])
    else:
        parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0], epilog=f"Rows: {', '.join(ROWS)}.")
        parser.add_argument("other", type=Path, help="the other checkout")
        parser.add_argument("rows", nargs="*", help="parts of the rows' names; all rows by default")
        parser.add_argument("--processes", type=int, help="pairs of processes for each row")
        parser.add_argument("--rounds", type=int, help="turns for each pair")
        with tempfile.TemporaryDirectory() as scratch:
            main(parser.parse_args(), scratch)
