"""Texts of many lengths, with one compilation for each bucket."""

import torch
from transformers import AutoModel, AutoTokenizer

import hal

NAME = "sentence-transformers/all-MiniLM-L6-v2"

model, tokenizer = AutoModel.from_pretrained(NAME), AutoTokenizer.from_pretrained(NAME)
buckets = {
    "dims": {"input_ids": 1, "attention_mask": 1, "token_type_ids": 1},
    "sizes": [16, 64],
    "pad": {"input_ids": tokenizer.pad_token_id},
}
fast = hal.compile(model, backend="mhlo", buckets=buckets)

for words in range(1, 60, 4):
    inputs = tokenizer("word " * words, return_tensors="pt")
    vectors = fast(**inputs).last_hidden_state  # One for each real token: the padding is cut off.
    torch.testing.assert_close(vectors, model(**inputs).last_hidden_state, rtol=1e-3, atol=1e-4)

print(fast.report)
assert fast.report.compilations == 2
