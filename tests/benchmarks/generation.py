"""Generation beside eager and beside torch.compile: the first answer, an artifact's first token, speed and memory.

    python tests/benchmarks/generation.py [CHECKOUT]

Each part has a fresh process and an empty cache. The starts take turns, as the machine's speed drifts. With CHECKOUT,
torch.compile runs on that copy of hal.
"""

import json
import os
import random
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import psutil
import torch
from engines import peak_bytes
from transformers import AutoTokenizer, LlamaForCausalLM

import hal

NAME = "HuggingFaceTB/SmolLM2-135M-Instruct"
SETTINGS = {"max_new_tokens": 64, "do_sample": False}
STARTS, ROUNDS, PROMPTS = 3, 9, 100


def chat():
    message, tokenizer = (
        [{"role": "user", "content": "Explain in detail how a compiler works."}],
        AutoTokenizer.from_pretrained(NAME),
    )
    return tokenizer.apply_chat_template(message, add_generation_prompt=True, return_tensors="pt", return_dict=True)


def load():
    return LlamaForCausalLM.from_pretrained(NAME, dtype=torch.float32)


def timed(action):
    start = time.perf_counter()
    return action(), time.perf_counter() - start


def started(action):
    """Loading the checkpoint and the tokenizer counts only for the process."""
    return {"s": timed(action)[1], "process, s": time.time() - psutil.Process().create_time()}


def resident():
    return psutil.Process().memory_info().rss


def recipe(path):
    model, prompt = load(), chat()
    model.forward = torch.compile(model.forward, backend="hal", options={"backend": "mhlo"})
    return started(lambda: model.generate(**prompt, **SETTINGS, cache_implementation="static"))


def cold(path):
    model, prompt, made = load(), chat(), []
    found = started(lambda: made.append(hal.compile(model)) or made[0].generate(**prompt, **SETTINGS))
    made[0].save(path)
    return found


def artifact(path):
    prompt = chat()
    return started(lambda: hal.load(path).generate(**prompt, **{**SETTINGS, "max_new_tokens": 1}))


def warm(path):
    libraries = resident()
    hal.compile(torch.nn.Identity())  # It imports the backend's tools.
    imports, model, prompt = resident(), load(), chat()
    fast, weights = hal.compile(model), sum(weight.nbytes for weight in model.parameters())
    tokens = fast.generate(**prompt, **SETTINGS)
    assert tokens.shape[1] == prompt["input_ids"].shape[1] + 64

    compilations, levels = fast.report.compilations, []
    for length in [1, 512, *random.Random(0).sample(range(2, 512), PROMPTS - 2)]:
        fast.generate(torch.randint(100, 40_000, (1, length)), max_new_tokens=4, do_sample=False)
        levels.append(resident() / 2**20)
    peak = peak_bytes()

    seconds = {"eager": [], "hal": []}
    for _ in range(ROUNDS):
        for name, engine in (("eager", model), ("hal", fast)):
            result, elapsed = timed(lambda engine=engine: engine.generate(**prompt, **SETTINGS))
            assert torch.equal(result, tokens)
            seconds[name].append(elapsed)
    return {
        **{f"{name}, tokens/s": 64 / statistics.median(each) for name, each in seconds.items()},
        "compilations for new lengths": fast.report.compilations - compilations,
        "peak beyond the imports / weights": (peak - imports) / weights,
        "with the backend's imports": (peak - libraries) / weights,
        "MB over the first 10 prompts": max(levels[:10]),
        "MB over the last 10": max(levels[-10:]),
    }


def run(part, folder):
    environment = {**os.environ, "HAL_CACHE_DIR": tempfile.mkdtemp(dir=folder)}
    for checkout in sys.argv[1:2] * (part == "recipe"):
        environment["PYTHONPATH"] = os.pathsep.join([checkout, *map(str, Path(checkout).glob("plugins/*"))])
    command = [sys.executable, __file__, "--part", part, Path(folder, "chat.hal")]
    printed = subprocess.run(command, env=environment, stdout=subprocess.PIPE, text=True, check=True).stdout
    found = json.loads(printed.splitlines()[-1])
    print(part.ljust(9), "; ".join(f"{name} {value:.4g}" for name, value in found.items()), flush=True)
    return found


if __name__ == "__main__":
    if sys.argv[1:2] == ["--part"]:
        print(json.dumps(globals()[sys.argv[2]](sys.argv[3])))
    else:
        with tempfile.TemporaryDirectory() as scratch:
            starts = [{part: run(part, scratch) for part in ("recipe", "cold", "artifact")} for _ in range(STARTS)]
            for part in starts[0]:
                print(
                    f"median of {part}:",
                    *(f"{statistics.median(s[part][k] for s in starts):.1f}" for k in starts[0][part]),
                )
            run("warm", scratch)
