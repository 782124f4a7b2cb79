"""Check and time hal on an NVIDIA GPU.

    python tests/gpu                          checks and timings; it is sized for 80 GB and 16 cores
    python tests/gpu --decoding               the speed of generation, which needs ten minutes of its own
    python tests/gpu --small -k BERT -k tf32  small models, and only the checks and workloads with such names
    python tests/gpu --device cpu --small     a rehearsal with no GPU

The exit status is 0 if something has run, no check has failed, and no target for speed was missed. Small models have
no targets. A check that is "not run" is no pass. All that has not finished after `--minutes` fails.
"""

import argparse
import contextlib
import functools
import importlib
import multiprocessing
import os
import sys
import tempfile
import threading
import time
import traceback

_FOR_TIMINGS = 0.55
"""The share of the time that the checks must leave."""


def check(name, device):
    import torch

    from gpu.device_checks import outcome

    return outcome(name, torch.device(device))


def timed(given):
    """The module with the workloads."""
    return importlib.import_module("gpu.decoding" if given.decoding else "gpu.timing")


def measure(workload, engine, given, compiled, turn):
    import torch

    timing = timed(given)
    prepare = functools.partial(timing.prepare, workload, engine, torch.device(given.device), given.small)
    try:
        call, first, choice = prepare()
    except Exception:
        return traceback.format_exc()
    finally:
        with contextlib.suppress(threading.BrokenBarrierError):  # A process that hangs or dies holds up no other.
            compiled.wait(max(given.deadline - time.time() - 120, 0))
    with turn:
        if engine == "auto":  # It chose beside other processes. With another config it chooses again, from cached code.
            call, _, choice = prepare(timeout=3599)
        return timing.seconds_of(call), first, choice


def result_of(task, given, failure):
    try:
        return task.get(max(given.deadline - time.time(), 0))
    except multiprocessing.TimeoutError:
        return failure("it did not finish")
    except Exception:
        return failure(traceback.format_exc())


def run_checks(names, given, context):
    """Gives each verdict."""
    with context.Pool(given.jobs, maxtasksperchild=1) as pool:
        for name, task in [(name, pool.apply_async(check, (name, given.device))) for name in names]:
            verdict, details = result_of(task, given, lambda why: ("FAIL", why))
            print(f"{verdict:<8}{name:<42}{details}", flush=True)
            yield verdict


def run_timings(workloads, given, context):
    """Gives each verdict."""
    from gpu.timing import PEER

    timing = timed(given)
    cases = [(workload, engine) for workload in workloads for engine in timing.engines_of(workload)]
    with context.Manager() as manager, context.Pool(len(cases), maxtasksperchild=1) as pool:
        shared = manager.Barrier(len(cases)), manager.Lock()
        tasks = {case: pool.apply_async(measure, (*case, given, *shared)) for case in cases}
        rows = {case: result_of(task, given, str) for case, task in tasks.items()}
    print(f"\n{'':<24}{'':<15}{'ms':>9}{'ratio':>7}{'first call, s':>15}")
    for (workload, engine), row in rows.items():
        if isinstance(row, str):
            print(f"{workload:<24}{engine:<15}FAIL {row}")
            yield "FAIL"
            continue
        peer = None if isinstance(rows.get((workload, PEER), ""), str) else rows[workload, PEER]
        verdict = "" if given.small else timing.verdict(workload, engine, row, peer)
        ratio = f"{row[0] / peer[0]:.2f}" if peer else ""
        print(f"{workload:<24}{engine:<15}{row[0] * 1e3:>9.3g}{ratio:>7}{row[1]:>15.1f}  {row[2]}  {verdict}")
        yield "FAIL" if verdict.startswith("MISSED") else "pass"


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--device", default="cuda:0")
    parser.add_argument("--small", action="store_true")
    parser.add_argument("--decoding", action="store_true")
    parser.add_argument("-k", action="append", dest="words", metavar="WORD")
    parser.add_argument("--jobs", type=int, default=max(os.cpu_count() * 3 // 4, 1), help="checks that run at once")
    parser.add_argument("--minutes", type=float, default=9.5)
    given = parser.parse_args()
    end = time.time() + 60 * given.minutes

    import torch

    from gpu import device_checks

    if given.device.startswith("cuda") and not torch.cuda.is_available():
        parser.error("PyTorch finds no NVIDIA GPU; to rehearse without one, pass --device cpu --small")
    given.device = str(torch.device("cuda", 0)) if given.device == "cuda" else given.device
    names, workloads = (
        [name for name in table if any(word.lower() in name.lower() for word in given.words or [""])]
        for table in ({} if given.decoding else device_checks.CHECKS, timed(given).WORKLOADS)
    )
    context = multiprocessing.get_context("spawn")
    with tempfile.TemporaryDirectory() as caches:  # A first call is timed from nothing.
        os.environ.update({name: f"{caches}/{name}" for name in ("HAL_CACHE_DIR", "TORCHINDUCTOR_CACHE_DIR")})
        given.deadline = end - 60 * given.minutes * _FOR_TIMINGS if workloads else end
        verdicts, given.deadline = [*run_checks(names, given, context)], end
        verdicts += run_timings(workloads, given, context) if workloads else []
    sys.exit("FAIL" in verdicts or "pass" not in verdicts)
