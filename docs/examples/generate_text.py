"""Generation: compiled once for prompts of any length, saved, and loaded into a pipeline."""

import tempfile

import torch
from transformers import AutoModelForCausalLM, AutoTokenizer, pipeline

import hal

NAME = "distilbert/distilgpt2"

model, tokenizer = AutoModelForCausalLM.from_pretrained(NAME), AutoTokenizer.from_pretrained(NAME)
fast, settings = hal.compile(model), {"max_new_tokens": 24, "do_sample": False}

for text in ("The capital of France is", "Once upon a time"):
    prompt = tokenizer(text, return_tensors="pt")
    tokens = fast.generate(**prompt, **settings)
    print(repr(tokenizer.decode(tokens[0])))
    assert torch.equal(tokens, model.generate(**prompt, **settings))

with tempfile.TemporaryDirectory() as folder:
    fast.save(folder, tokenizer)
    loaded = hal.load(folder)
    print(pipeline("text-generation", model=loaded, tokenizer=loaded.tokenizer)("In the beginning", **settings))
    assert loaded.report.compilations == 0
