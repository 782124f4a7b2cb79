"""Scores for pairs of a question and a passage, with every program compiled before the first question."""

import numpy
from sentence_transformers import CrossEncoder

import hal

model = CrossEncoder("cross-encoder/ms-marco-MiniLM-L6-v2")
fast = hal.compile(model, dynamic=True, buckets={"dims": {"input_ids": 1}, "sizes": [32, 128]})
fast.predict([("a first call", "shows hal the inputs")])
fast.precompile({"input_ids": (12, 128)}, progress=lambda done, total: print(f"compiled {done} of {total}"))
compilations = fast.report.compilations

passages = ["Water boils at 100 degrees. " * count for count in range(1, 13)]
for count in (1, 3, 8, 12):
    pairs = [("When does water boil?", passage) for passage in passages[:count]]
    numpy.testing.assert_allclose(fast.predict(pairs), model.predict(pairs), atol=1e-4)

assert fast.report.compilations == compilations == 4
