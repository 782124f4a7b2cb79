"""SmolLM2's decoding beside llama.cpp's, in float32 and in 8 bits; and what int8 does to its perplexity.

    python tests/benchmarks/decoding.py FOLDER_OF_LLAMA_BENCH [--tokens 128] [--rounds 7]

Both engines decode from an empty cache, and take turns. hal's time includes transformers' own loop, which picks each
token; llama-bench feeds random ones. llama.cpp must be built for this CPU, and runs with its fastest settings.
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
import gguf
import llama_build
import torch
from transformers import AutoTokenizer, LlamaForCausalLM

import hal

NAME = "HuggingFaceTB/SmolLM2-135M-Instruct"
PAGE, PAGE_TOKENS = "f324d43:README.md", 512
"""A text that does not change."""
FORMS = {"float32": (None, "F32"), "int8": ("int8", "Q8_0")}


def write_gguf(model, path):
    """Without a tokenizer, which llama-bench does not need."""
    config, writer = model.config, gguf.GGUFWriter(path, "llama")
    writer.add_context_length(config.max_position_embeddings)
    writer.add_embedding_length(config.hidden_size)
    writer.add_feed_forward_length(config.intermediate_size)
    writer.add_block_count(config.num_hidden_layers)
    writer.add_head_count(config.num_attention_heads)
    writer.add_head_count_kv(config.num_key_value_heads)
    writer.add_layer_norm_rms_eps(config.rms_norm_eps)
    writer.add_vocab_size(config.vocab_size)
    writer.add_tokenizer_model("no_vocab")
    names = gguf.get_tensor_name_map(gguf.MODEL_ARCH.LLAMA, config.num_hidden_layers)
    for name, weight in model.named_parameters():
        writer.add_tensor(names.get_name(name, try_suffixes=(".weight",)), weight.detach().numpy())
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()


def write_gguf_files(model, tools, folder):
    write_gguf(model, folder / "F32")
    subprocess.run([tools / "llama-quantize", folder / "F32", folder / "Q8_0", "Q8_0"], capture_output=True, check=True)


def llama_rate(options, path, settings, repeats=1):
    """Without the caller's OpenMP settings: a passive wait, for one, slows llama.cpp's many short loops."""
    command = [options.llama / "llama-bench", "-m", path, "-p", 0, "-n", options.tokens, "-r", repeats, *settings]
    environment = {name: value for name, value in os.environ.items() if not name.startswith(("OMP_", "GOMP_"))}
    printed = subprocess.run([*map(str, command), "-o", "json"], capture_output=True, check=True, env=environment)
    return max(json.loads(printed.stdout)[0]["samples_ts"])


def fastest_settings(options, path):
    """With at most hal's threads, flash attention or not, and the weights mapped or read."""
    threads = sorted({torch.get_num_threads(), max(torch.get_num_threads() // 2, 1)})
    choices = itertools.product(threads, ("on", "off"), ("mmap", "none"))
    candidates = [("-t", count, "-fa", flash, "-lm", loading) for count, flash, loading in choices]
    return max(candidates, key=lambda settings: llama_rate(options, path, settings, min(options.rounds, 3)))


def seconds(action):
    start = time.perf_counter()
    action()
    return time.perf_counter() - start


def hal_rate(model, tokens):
    settings = {"max_new_tokens": tokens, "do_sample": False, "eos_token_id": None}
    return tokens / seconds(lambda: model.generate(torch.tensor([[1]]), **settings))


def bandwidth(large):
    """Bytes a second that all threads read, by the faster of two ways."""
    ways = (large.sum, lambda: large @ large[0])
    return large.nbytes / min(map(seconds, ways))


def perplexity(model, tokens):
    return torch.nn.functional.cross_entropy(model(tokens, use_cache=False).logits[0, :-1], tokens[0, 1:]).exp().item()


def main(options, folder):
    print("llama.cpp:", llama_build.checked_system_info(options.llama))
    model, large = LlamaForCausalLM.from_pretrained(NAME, dtype=torch.float32), torch.ones(2**17, 2**10)
    write_gguf_files(model, options.llama, folder)
    settings = {file: fastest_settings(options, folder / file) for _, file in FORMS.values()}
    for file, chosen in settings.items():
        print(f"llama-bench's settings for {file}:", *chosen)
    compiled = {form: hal.compile(model, quantize=quantize) for form, (quantize, _) in FORMS.items()}
    for each in compiled.values():
        hal_rate(each, options.tokens)
    rounds = [
        {
            "bandwidth": bandwidth(large),
            **{(form, "hal"): hal_rate(compiled[form], options.tokens) for form in FORMS},
            **{
                (form, "llama"): llama_rate(options, folder / file, settings[file]) for form, (_, file) in FORMS.items()
            },
        }
        for _ in range(options.rounds)
    ]
    median = {key: statistics.median(each[key] for each in rounds) for key in rounds[0]}
    text = subprocess.check_output(["git", "show", PAGE], cwd=Path(__file__).parent, text=True)
    page = AutoTokenizer.from_pretrained(NAME)(text, return_tensors="pt").input_ids[:, :PAGE_TOKENS]
    engines.print_header("Weights", "hal, tokens/s", "llama.cpp", "Ratio", "Share of bandwidth", "Perplexity")
    for form, (quantize, _) in FORMS.items():
        own, other = median[form, "hal"], median[form, "llama"]
        share = own * model.num_parameters() * (1 if quantize else 4) / median["bandwidth"]
        cells = f"{own:.1f}", f"{other:.1f}", f"{own / other:.2f}", f"{share:.0%}"
        engines.print_row(form, *cells, f"{perplexity(compiled[form], page):.2f}")
    print(f"bandwidth: {median['bandwidth'] / 1e9:.1f} GB/s; eager's perplexity: {perplexity(model, page):.2f}")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("llama", type=lambda path: Path(path).resolve(), help="the folder that holds llama-bench")
    parser.add_argument("--tokens", type=int, default=128)
    parser.add_argument("--rounds", type=int, default=7)
    with torch.no_grad(), tempfile.TemporaryDirectory() as scratch:
        main(parser.parse_args(), Path(scratch))
