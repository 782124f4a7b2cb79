"""`hal.Engine` on SmolLM2 beside llama.cpp's batched benchmark, in float32 and in 8 bits.

    python tests/benchmarks/batching.py FOLDER_OF_LLAMA_BATCHED_BENCH [--tokens 128] [--rounds 5]

Each request has a prompt of its own. Decoding is timed from when every prompt has been read, as llama.cpp times it;
"whole" also counts the prompts. hal's time includes picking each token and handing it to the caller, while
llama-batched-bench feeds random ones. llama.cpp must be built for this CPU, and runs with its fastest settings.
"""

import argparse
import itertools
import json
import os
import statistics
import subprocess
import tempfile
import time
from pathlib import Path

import engines
import llama_build
import torch
from decoding import FORMS, NAME, write_gguf_files
from transformers import LlamaForCausalLM

import hal

PROMPT, REQUESTS, PREFIX, QUESTION = 32, 8, 800, 20


def llama_rates(options, path, settings):
    """Tokens a second for eight sequences: while decoding, and over the whole run."""
    sizes = ["-c", REQUESTS * (PROMPT + options.tokens + 256), "-npp", PROMPT, "-ntg", options.tokens, "-npl", REQUESTS]
    command = [options.llama / "llama-batched-bench", "-m", path, *sizes, *settings, "--output-format", "jsonl"]
    environment = {name: value for name, value in os.environ.items() if not name.startswith(("OMP_", "GOMP_"))}
    done = subprocess.run([*map(str, command)], capture_output=True, check=True, env=environment, text=True)
    row = next(
        json.loads(line[line.index("{") :]) for line in (done.stdout + done.stderr).splitlines() if "t_tg" in line
    )
    return row["speed_tg"], REQUESTS * options.tokens / row["t"]


def fastest_settings(options, path):
    """With flash attention or not, and with one cache for all sequences or one for each."""
    threads = torch.get_num_threads()
    choices = itertools.product(("on", "off"), (["-kvu"], []))
    candidates = [("-t", threads, "-tb", threads, "-fa", flash, *unified) for flash, unified in choices]
    return max(candidates, key=lambda settings: max(llama_rates(options, path, settings)[0] for _ in range(2)))


def random_tokens(count):
    return torch.randint(100, 40_000, (count,)).tolist()


def hal_rates(engine, requests, tokens):
    """As `llama_rates`. Tokens that came before the last request's first count only towards the whole."""
    start = time.perf_counter()
    settings = {"max_new_tokens": tokens, "do_sample": False, "eos_token_id": None}
    streams = [engine.submit(random_tokens(PROMPT), **settings) for _ in range(requests)]
    next(streams[-1])
    first_token, earlier = time.perf_counter(), sum(stream._request.row.generated for stream in streams)
    assert sum(len(list(stream)) for stream in streams) == requests * tokens - 1
    end = time.perf_counter()
    return (requests * tokens - earlier) / (end - first_token), requests * tokens / (end - start)


def first_token_seconds(engine):
    """For a new prefix and a question; and then for that prefix and another question."""
    prefix, times = random_tokens(PREFIX), []
    for _ in range(2):
        start = time.perf_counter()
        next(engine.submit(prefix + random_tokens(QUESTION), max_new_tokens=1, do_sample=False))
        times.append(time.perf_counter() - start)
    return times


def main(options, folder):
    print("llama.cpp:", llama_build.checked_system_info(options.llama))
    model = LlamaForCausalLM.from_pretrained(NAME, dtype=torch.float32)
    write_gguf_files(model, options.llama, folder)
    names = "One request", "Eight", "Over one", "llama.cpp", "Over llama.cpp", "Whole, over llama.cpp"
    rows = []
    for form, (quantize, file) in FORMS.items():
        settings = fastest_settings(options, folder / file)
        print(f"llama-batched-bench's settings for {file}:", *settings)
        with hal.Engine(hal.compile(model, quantize=quantize), slots=REQUESTS) as engine:
            hal_rates(engine, REQUESTS, 8)
            rounds = [
                (
                    hal_rates(engine, 1, options.tokens)[0],
                    *hal_rates(engine, REQUESTS, options.tokens),
                    *llama_rates(options, folder / file, settings),
                    *first_token_seconds(engine),
                )
                for _ in range(options.rounds)
            ]
        one, eight, whole, llama, llama_whole, new, seen = map(statistics.median, zip(*rounds))
        rates = f"{one:.0f}", f"{eight:.0f}", f"{eight / one:.2f}", f"{llama:.0f}", f"{eight / llama:.2f}"
        rows.append((form, *rates, f"{whole / llama_whole:.2f}", f"{new:.3f}", f"{seen:.3f}", f"{seen / new:.2f}"))
    engines.print_header("Weights", *names, "First token, s", "With the prefix seen", "Ratio")
    for row in rows:
        engines.print_row(*row)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("llama", type=lambda path: Path(path).resolve(), help="the folder of llama-batched-bench")
    parser.add_argument("--tokens", type=int, default=128)
    parser.add_argument("--rounds", type=int, default=5)
    with torch.no_grad(), tempfile.TemporaryDirectory() as scratch:
        torch.manual_seed(0)
        main(parser.parse_args(), Path(scratch))
