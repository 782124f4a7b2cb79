"""A compiled model inside a transformers pipeline, on mhlo and on the IPU emulator."""

from transformers import AutoModelForSequenceClassification, AutoTokenizer, pipeline

import hal

NAME = "distilbert/distilbert-base-uncased-finetuned-sst-2-english"
TEXTS = ["I love you", "I hate you"]

model, tokenizer = AutoModelForSequenceClassification.from_pretrained(NAME), AutoTokenizer.from_pretrained(NAME)
expected = pipeline("text-classification", model=model, tokenizer=tokenizer, device="cpu")(TEXTS)

for config in ({"backend": "mhlo"}, {"backend": "ipu", "device": "emulator"}):
    with hal.compile(model, config) as fast:
        results = pipeline("text-classification", model=fast, tokenizer=tokenizer, device="cpu")(TEXTS)
        print(config, results)
        assert fast.report.verified
    for result, plain in zip(results, expected):
        assert result["label"] == plain["label"] and abs(result["score"] - plain["score"]) < 1e-4
