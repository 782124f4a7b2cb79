"""Sentence embeddings for texts of any length, in calls of any size."""

import numpy
from sentence_transformers import SentenceTransformer

import hal

model = SentenceTransformer("sentence-transformers/all-MiniLM-L6-v2")
fast = hal.compile(model, dynamic=True)

texts = [f"text {number} " + "says a little more " * (number % 12) for number in range(120)]
for start, count in [(0, 1), (1, 7), (8, 40), (48, 12), (60, 31)]:
    call = texts[start : start + count]
    numpy.testing.assert_allclose(fast.encode(call), model.encode(call), atol=1e-5)

print(fast.report)
assert fast.report.compilations <= 8
