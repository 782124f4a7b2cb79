"""Timing generation in bfloat16: one request by `generate`, and many by `hal.Engine`."""

import time

import torch

import hal
from gpu import timing, workloads

PROMPT = 32
WORKLOADS = {
    "Llama 1B decoding": {"sizes": {}, "requests": 1, "over_peer": 2.5},
    "Llama 8B decoding": {"sizes": workloads.LLAMA_8B, "requests": 1, "least": 160},
    "Llama 1B, 32 requests": {"sizes": {}, "requests": 32, "least": 15_000},
}
"""Each with the fewest tokens a second that hal may make: as a number, or over `torch.compile`'s."""


def engines_of(workload):
    return [timing.PEER, "mhlo"] if "over_peer" in WORKLOADS[workload] else ["mhlo"]


def prepare(workload, engine, gpu, small):
    """As `timing.prepare`. A call gives its number of new tokens, and its time includes the prompts."""
    torch.manual_seed(0)
    with gpu:
        model = workloads.llama(torch.bfloat16, small, **WORKLOADS[workload]["sizes"])[0]
    requests, tokens = WORKLOADS[workload]["requests"], 8 if small else 512
    settings, started = {"max_new_tokens": tokens, "do_sample": False, "eos_token_id": None}, time.perf_counter()
    fast = model if engine == timing.PEER else hal.compile(model, backend=engine, device=gpu.type)
    if engine == timing.PEER:  # With a static cache, transformers compiles its steps with CUDA graphs.
        settings["cache_implementation"] = "static"
    server = hal.Engine(fast, slots=requests, max_length=1024) if requests > 1 else None

    def call():
        prompts = torch.randint(999, (requests, PROMPT))
        if server is None:
            return fast.generate(prompts.to(gpu), **settings).shape[1] - PROMPT
        return sum(len(list(stream)) for stream in [server.submit(ids, **settings) for ids in prompts.tolist()])

    call()
    report = getattr(fast, "report", None)
    return call, time.perf_counter() - started, f"{report.backend}, {report.route}" if report else ""


def seconds_of(call):
    """For one token."""
    return timing.seconds_of(call) / call()


def verdict(workload, engine, row, peer):
    """As `timing.verdict`, with the seconds of a token."""
    target = WORKLOADS[workload]
    least = target.get("least") or (peer and target["over_peer"] / peer[0])
    if engine == timing.PEER or not least:
        return f"{1 / row[0]:,.0f} tokens/s"
    return f"{'met' if 1 / row[0] >= least else 'MISSED'}: {1 / row[0]:,.0f} tokens/s, of {least:,.0f}"
