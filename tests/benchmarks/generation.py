"""Generation beside eager and beside torch.compile: speed, the first answer, an artifact's first token, and memory.

    python tests/benchmarks/generation.py [CHECKOUT]

Each part has a fresh process and an empty cache. With CHECKOUT, torch.compile runs on that copy of hal.
"""

import json
import os
import random
import resource
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path

STARTED = time.perf_counter()

import psutil  # noqa: E402
import torch  # noqa: E402
from transformers import AutoTokenizer, LlamaForCausalLM  # noqa: E402

import hal  # noqa: E402

NAME = "HuggingFaceTB/SmolLM2-135M-Instruct"
SETTINGS = {"max_new_tokens": 64, "do_sample": False}
ROUNDS, PROMPTS = 9, 100


def chat(tokenizer):
    message = [{"role": "user", "content": "Explain in detail how a compiler works."}]
    return tokenizer.apply_chat_template(message, add_generation_prompt=True, return_tensors="pt", return_dict=True)


def load():
    return LlamaForCausalLM.from_pretrained(NAME, dtype=torch.float32), AutoTokenizer.from_pretrained(NAME)


def timed(action):
    start = time.perf_counter()
    return action(), time.perf_counter() - start


def resident():
    return psutil.Process().memory_info().rss


def recipe(folder):
    model, tokenizer = load()
    model.forward = torch.compile(model.forward, backend="hal", options={"backend": "mhlo"})
    return {
        "first answer, s": timed(lambda: model.generate(**chat(tokenizer), **SETTINGS, cache_implementation="static"))[
            1
        ]
    }


def compiled(folder):
    libraries = resident()
    _, importing = timed(lambda: hal.compile(torch.nn.Identity()))  # It imports the backend's tools.
    imports = resident()
    model, tokenizer = load()
    prompt, weights = chat(tokenizer), sum(weight.nbytes for weight in model.parameters())
    fast, wrapping = timed(lambda: hal.compile(model))
    tokens, cold = timed(lambda: fast.generate(**prompt, **SETTINGS))
    found = {"first answer, s": importing + wrapping + cold, "with imports, s": time.perf_counter() - STARTED}
    assert tokens.shape[1] == prompt["input_ids"].shape[1] + 64

    compilations, levels = fast.report.compilations, []
    for length in [1, 512, *random.Random(0).sample(range(2, 512), PROMPTS - 2)]:
        fast.generate(torch.randint(100, 40_000, (1, length)), max_new_tokens=4, do_sample=False)
        levels.append(resident())
    peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * 1024
    found["compilations for new lengths"] = fast.report.compilations - compilations
    found["peak / weights"] = (peak - imports) / weights
    found["with the backend's imports"] = (peak - libraries) / weights
    found["MB, prompts 1-10 and 91-100"] = [round(max(part) / 2**20) for part in (levels[:10], levels[-10:])]

    seconds = {"eager": [], "hal": []}
    for _ in range(ROUNDS):
        for name, engine in (("eager", model), ("hal", fast)):
            result, elapsed = timed(lambda engine=engine: engine.generate(**prompt, **SETTINGS))
            assert torch.equal(result, tokens)
            seconds[name].append(elapsed)
    found.update({f"{name}, tokens/s": 64 / statistics.median(each) for name, each in seconds.items()})
    ratios = sorted(eager / own for eager, own in zip(*seconds.values()))
    found["speed-up: least, median, most"] = [round(x, 2) for x in (ratios[0], statistics.median(ratios), ratios[-1])]
    fast.save(Path(folder, "chat.hal"), tokenizer)
    return found


def artifact(folder):
    prompt = chat(AutoTokenizer.from_pretrained(NAME))  # As for the first answer, loading the tokenizer is not timed.

    def first_token():
        loaded = hal.load(Path(folder, "chat.hal"))
        loaded.generate(**prompt, **{**SETTINGS, "max_new_tokens": 1})
        assert loaded.report.compilations == 0

    return {"first token, s": timed(first_token)[1], "with imports, s": time.perf_counter() - STARTED}


def run(part, folder, checkout=None):
    environment = {**os.environ, "HAL_CACHE_DIR": tempfile.mkdtemp(dir=folder)}
    if checkout:
        environment["PYTHONPATH"] = os.pathsep.join([checkout, *map(str, Path(checkout).glob("plugins/*"))])
    command = [sys.executable, __file__, "--part", part, folder]
    printed = subprocess.run(command, env=environment, stdout=subprocess.PIPE, text=True, check=True).stdout
    for name, value in json.loads(printed.splitlines()[-1]).items():
        print(
            f"{part} {checkout or ''}".ljust(24), name.ljust(32), round(value, 2) if isinstance(value, float) else value
        )


if __name__ == "__main__":
    if sys.argv[1:2] == ["--part"]:
        print(json.dumps(globals()[sys.argv[2]](sys.argv[3])))
    else:
        with tempfile.TemporaryDirectory() as scratch:
            for arguments in [("recipe", *sys.argv[1:2]), ("compiled",), ("artifact",)]:
                run(arguments[0], scratch, *arguments[1:])
