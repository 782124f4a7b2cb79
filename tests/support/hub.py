"""The public models that the slow tests and the benchmarks download."""

TEXT_MODELS = [
    "sentence-transformers/all-MiniLM-L6-v2",
    "distilbert/distilbert-base-uncased-finetuned-sst-2-english",
    "distilbert/distilgpt2",
]
IMAGE_MODELS = ["microsoft/resnet-50", "google/vit-base-patch16-224"]
MORE_MODELS = [
    "google-bert/bert-base-uncased",
    "google-t5/t5-small",
    "openai/whisper-tiny",
    "facebook/dinov2-small",
    "HuggingFaceTB/SmolLM2-135M-Instruct",
]
