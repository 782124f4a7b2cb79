"""The models by which speed on a GPU is judged, with random weights. `small` ones are for a rehearsal."""

import torch
import transformers

_SMALL = {
    "num_hidden_layers": 1,
    "hidden_size": 64,
    "num_attention_heads": 8,
    "intermediate_size": 64,
    "vocab_size": 999,
}
_LLAMA_1B = {
    "vocab_size": 128256,
    "hidden_size": 2048,
    "intermediate_size": 8192,
    "num_hidden_layers": 16,
    "num_attention_heads": 32,
    "num_key_value_heads": 8,
    "tie_word_embeddings": True,
    "max_position_embeddings": 8192,
}

LLAMA_8B = {"hidden_size": 4096, "intermediate_size": 14336, "num_hidden_layers": 32, "tie_word_embeddings": False}
"""Where it differs from the 1B."""


def bert(dtype, small, batch=32, kind=transformers.AutoModel):
    model = kind.from_config(transformers.BertConfig(**(_SMALL if small else {})), dtype=dtype)
    mask = (torch.arange(128) < 123).long().repeat(batch, 1)
    return model.eval(), {"input_ids": torch.randint(999, (batch, 128)), "attention_mask": mask}


def llama(dtype, small, **sizes):
    config = transformers.LlamaConfig(**{**_LLAMA_1B, **sizes, **(_SMALL if small else {})})
    inputs = {"input_ids": torch.randint(999, (1, 64 if small else 4096)), "use_cache": False, "logits_to_keep": 1}
    return transformers.AutoModelForCausalLM.from_config(config, dtype=dtype).eval(), inputs


def resnet(dtype, small):
    config = transformers.ResNetConfig(**({"depths": [1], "hidden_sizes": [16], "embedding_size": 8} if small else {}))
    images = torch.randn((2, 3, 32, 32) if small else (32, 3, 224, 224), dtype=dtype)
    return transformers.AutoModelForImageClassification.from_config(config, dtype=dtype).eval(), {
        "pixel_values": images
    }


def bert_to_train(dtype, small):
    """Its weights are float32, and it runs under autocast."""
    model, inputs = bert(torch.float32, small, kind=transformers.AutoModelForSequenceClassification)
    return model.train(), {**inputs, "labels": torch.randint(2, (32,))}
