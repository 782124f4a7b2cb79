"""The public models that the slow tests and the benchmarks download."""

TEXT_MODELS = [
    "sentence-transformers/all-MiniLM-L6-v2",
    "distilbert/distilbert-base-uncased-finetuned-sst-2-english",
    "distilbert/distilgpt2",
]
IMAGE_MODELS = ["microsoft/resnet-50", "google/vit-base-patch16-224"]
