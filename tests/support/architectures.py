"""A tiny model of any causal-LM architecture in transformers, made by shrinking its default config."""

import torch
import transformers
from transformers.models.auto.modeling_auto import MODEL_FOR_CAUSAL_LM_MAPPING_NAMES

KINDS = sorted(MODEL_FOR_CAUSAL_LM_MAPPING_NAMES)
VOCABULARY, WINDOW = 96, 12
_SIZES = {
    VOCABULARY: "vocab_size vocab_size_per_layer_input",
    32: "hidden_size d_model n_embd emb_dim embed_dim embedding_size word_embed_proj_dim lru_width embedding_dim "
    "attention_hidden_size input_embedding_size output_embedding_size mamba_d_ssm",
    48: "intermediate_size ffn_dim decoder_ffn_dim encoder_ffn_dim n_inner d_inner dff ffn_hidden_size dim_ff "
    "intermediate_size_mlp dense_intermediate_size shared_intermediate_size prefix_dense_intermediate_size",
    16: "moe_intermediate_size shared_expert_intermediate_size moe_shared_expert_intermediate_size "
    "expert_ffn_hidden_size index_n_heads q_lora_rank kv_lora_rank mamba_chunk_size chunk_size o_lora_rank",
    8: "head_dim d_head dim_head kv_channels v_head_dim qk_rope_head_dim qk_nope_head_dim global_head_dim "
    "linear_key_head_dim linear_value_head_dim linear_head_dim state_size ssm_state_size mamba_d_state index_head_dim "
    "hidden_size_per_layer_input laurel_rank swa_head_dim qk_head_dim",
    4: "num_attention_heads n_head n_heads num_heads decoder_attention_heads encoder_attention_heads "
    "num_decoder_attention_heads num_experts num_local_experts n_routed_experts moe_num_experts rotary_dim "
    "linear_num_value_heads linear_num_key_heads linear_num_heads mamba_n_heads mamba_num_heads "
    "swa_num_attention_heads zero_expert_num",
    2: "num_key_value_heads num_experts_per_tok num_experts_per_token moe_k moe_topk num_hidden_layers "
    "n_layer n_layers num_layers decoder_layers encoder_layers num_decoder_layers num_blocks "
    "swa_num_key_value_heads",
    1: "n_group num_expert_group topk_group n_groups mamba_n_groups first_k_dense_replace",
    WINDOW: "sliding_window attention_chunk_size attention_window_size window_size sliding_window_size index_topk",
    256: "max_position_embeddings n_positions max_seq_len max_target_positions",
    0: "num_kv_shared_layers",
}
_SMALL = {name: size for size, names in _SIZES.items() for name in names.split()}
_LAYERS = [name for name in _SIZES[2].split() if "layer" in name]
_NEEDED = ("head_dim", "num_key_value_heads", "num_experts_per_tok", "n_routed_experts")
"""Some default configs leave these out, and their models do not run so."""
_HYBRID = {"layer_types": ["linear_attention", "full_attention"]}
_MAMBA_2 = {"mamba_d_head": 16}
_EVERY_OTHER = {"attn_layer_period": 2, "attn_layer_offset": 1, "mamba_dt_rank": 4}
_INDEXER = {"indexer_n_heads": 16, "indexer_kv_heads": 1, "indexer_head_dim": 8, "indexer_budget": 8}
_QWEN_4 = {**_INDEXER, "indexer_compress_ratio": 2}
_INKLING = {"unpadded_vocab_size": VOCABULARY}
_LOOP = {"n_input_layers": 1, "n_recurrent_layers": 1, "n_output_layers": 1}
_ZAMBA = {"num_hidden_layers": 3, "layers_block_type": ["linear_attention", "hybrid", "hybrid"]}
OWN_SETTINGS = {
    "bamba": {**_MAMBA_2, "attn_layer_indices": [1]},
    "blt": {"encoder_hash_byte_group_vocab": 32},
    "cohere_compass_text": {"rope_parameters": {"full_attention": {"rope_type": "default", "rope_theta": 1e4}}},
    "dbrx": {"attn_config": {"rope_theta": 1e4, "kv_n_heads": 2, "clip_qkv": 8.0}, "ffn_config": {"hidden_size": 32}},
    "dory": {
        "num_hidden_layers": 3,
        "layer_types": ["sliding_attention", "full_attention", "sliding_attention"],
        **_LOOP,
    },
    "dots1": {"n_shared_experts": 1},
    "dots3_note": {
        "vision_config": {"adapter_in_dim": 32, "adapter_out_dim": 32},
        "audio_config": {"adapter_input_size": 32, "adapter_output_size": 32},
    },
    "granitemoehybrid": {**_MAMBA_2, **_HYBRID},
    "inkling2_loop_text": {
        **_INKLING,
        "loop_layer_index_start": 1,
        "loop_layer_index_end": 2,
        "n_layers_per_attn_res_block": 1,
    },
    "inkling2_text": _INKLING,
    "jamba": _EVERY_OTHER,
    "kolibri1_1": {
        "layer_types": ["indexed_attention", "sliding_attention"],
        "index_layers": [0],
        "kv_source_layers": [0, 1],
        "head_dim": 16,
        "index_head_dim": 16,
        "index_num_heads": 2,
    },
    "lfm2": {"layer_types": ["conv", "full_attention"]},
    "lfm2_moe": {"layer_types": ["conv", "full_attention"], "num_dense_layers": 1},
    "longcat_flash": {"qk_head_dim": 16},
    "mamba2": {"head_dim": 16},
    "qwen4_exp": {"text_config": _QWEN_4},
    "qwen4_exp_text": _QWEN_4,
    "recurrent_gemma": {"block_types": ["recurrent", "attention"]},
    "reformer": {"axial_pos_embds_dim": [16, 16], "axial_pos_shape": [16, 16], "attn_layers": ["local"] * 2},
    "xlstm": {"hidden_size": 128, "embedding_dim": 128, "num_heads": 2},
    "xmod": {"default_language": "en_XX"},
    "zamba": {**_ZAMBA, "attention_head_dim": 16, "attention_hidden_size": 64, "mamba_dt_rank": 4},
    "zamba2": {**_ZAMBA, "hybrid_layer_ids": [1, 2], "attention_hidden_size": 64},
    "zaya": {"num_experts_per_tok": 1},
}
"""What an architecture needs beside that, for its sizes to fit together."""


def _shrunk(config):
    """Keywords for a small config like this one. A list with an item for each layer keeps each kind of layer."""
    own = config.to_dict()
    depth = next((own[name] for name in _LAYERS if isinstance(own.get(name), int)), None)
    settings = {name: _SMALL[name] for name, value in own.items() if name in _SMALL and type(value) is int and value}
    settings.update({name: _SMALL[name] for name in _NEEDED if own.get(name, 0) is None})
    if "kv_lora_rank" in settings and "num_key_value_heads" in settings:
        settings["num_key_value_heads"] = _SMALL["num_attention_heads"]
    by_layer = {name: value for name, value in own.items() if isinstance(value, list) and len(value) == depth}
    by_layer = {name: value for name, value in by_layer.items() if "token" not in name and depth > 2}
    kinds = list(dict.fromkeys(zip(*(map(repr, each) for name, each in by_layer.items() if "type" in name))))
    typed = [tuple(repr(each[i]) for name, each in by_layer.items() if "type" in name) for i in range(depth or 0)]
    kept = ([typed.index(kind) for kind in kinds] * 2)[: max(len(kinds), 2)] or [0, 1]
    settings.update({name: [_item(name, each[index]) for index in kept] for name, each in by_layer.items()})
    settings.update({name: len(kept) for name in _LAYERS if name in settings})
    settings.update({name: 0.3 for name in ("initializer_range", "init_std") if isinstance(own.get(name), float)})
    settings.update({name: 1 for name, value in own.items() if name.endswith("_token_id") and value is not None})
    settings.update({name: 0 for name in ["pad_token_id"] if name in own})
    settings.update({name: True for name in ("is_decoder", "use_cache") if name in own})
    for name in config.sub_configs:
        if (inner := getattr(config, name, None)) is not None:
            settings[name] = {**({"model_type": inner.model_type} if inner.model_type else {}), **_shrunk(inner)}
    return settings


def _item(name, value):
    return _SMALL.get(name, value) if type(value) is int else value


def tiny(kind):
    """The model, with seeded random weights."""
    own, cls = OWN_SETTINGS.get(kind, {}), transformers.CONFIG_MAPPING[kind]
    settings = _shrunk(cls())
    for name, value in own.items():
        settings[name] = {**settings[name], **value} if name in cls.sub_configs and name in settings else value
    config, model_class = cls(**settings), getattr(transformers, MODEL_FOR_CAUSAL_LM_MAPPING_NAMES[kind])
    with torch.device("meta"):
        size = transformers.AutoModelForCausalLM.from_config(config).num_parameters()
    assert size < 2**26, f"a tiny {model_class.__name__} has {size:,} weights"
    torch.manual_seed(0)
    model = transformers.AutoModelForCausalLM.from_config(config, dtype=torch.float32).eval()
    for weight in (weight for weight in model.parameters() if weight.is_floating_point() and not weight.any()):
        torch.nn.init.normal_(weight, std=0.1)  # A router of zeros would tie, and PyTorch breaks ties as it likes.
    model.generation_config.update(eos_token_id=None, forced_eos_token_id=None, pad_token_id=0, do_sample=False)
    return model
