"""Greedy generation through torch.compile. A static cache keeps every token's shapes the same."""

import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

NAME = "distilbert/distilgpt2"

model, tokenizer = AutoModelForCausalLM.from_pretrained(NAME), AutoTokenizer.from_pretrained(NAME)
prompts = [tokenizer(text, return_tensors="pt") for text in ("The capital of France is", "Once upon a time")]
settings = {"max_length": 32, "do_sample": False, "cache_implementation": "static"}
expected = [model.generate(**prompt, **settings) for prompt in prompts]

model.forward = torch.compile(model.forward, backend="hal", options={"backend": "mhlo"})

for prompt, plain in zip(prompts, expected):
    tokens = model.generate(**prompt, **settings)
    print(repr(tokenizer.decode(tokens[0])))
    assert torch.equal(tokens, plain)
