"""Tiny vision-language models, each with a prompt that holds a picture."""

import torch
import transformers

PICTURE = 47
_LAYERS = {"hidden_size": 16, "intermediate_size": 24, "num_hidden_layers": 1, "num_attention_heads": 2}
_TEXT = {**_LAYERS, "vocab_size": 48, "num_key_value_heads": 1, "initializer_range": 0.4, "eos_token_id": None}
_TEXT.update(pad_token_id=0, bos_token_id=1)
_VISION = {**_LAYERS, "image_size": 16, "patch_size": 8, "initializer_range": 0.4}


def _made(kind, **settings):
    torch.manual_seed(0)
    config = transformers.AutoConfig.for_model(kind, **settings)
    model = transformers.AutoModelForImageTextToText.from_config(config).eval()
    model.generation_config.update(eos_token_id=None, pad_token_id=0)
    return model


def _prompt(length, places, types=None):
    ids = torch.randint(3, 40, (1, length), generator=torch.Generator().manual_seed(length))
    ids[:, 2 : 2 + places] = PICTURE
    return {
        "input_ids": ids,
        "attention_mask": torch.ones_like(ids),
        **({types: (ids == PICTURE).long()} if types else {}),
    }


def llava(length):
    towers = {
        "vision_config": {"model_type": "clip_vision_model", **_VISION},
        "text_config": {"model_type": "llama", **_TEXT},
    }
    model = _made("llava", **towers, image_token_index=PICTURE, vision_feature_layer=-1)
    return model, {**_prompt(length, 4), "pixel_values": torch.randn(1, 3, 16, 16)}


def smolvlm(length):
    model = _made(
        "smolvlm",
        vision_config=_VISION,
        text_config={"model_type": "llama", **_TEXT},
        image_token_id=PICTURE,
        pad_token_id=0,
    )
    pixels = {"pixel_values": torch.randn(1, 2, 3, 16, 16), "pixel_attention_mask": torch.ones(1, 2, 16, 16).bool()}
    return model, {**_prompt(length, 2), **pixels}


def gemma3(length):
    """The picture's tokens attend to one another."""
    text = {**_TEXT, "head_dim": 8, "num_hidden_layers": 2, "sliding_window": 6}
    text["layer_types"] = ["sliding_attention", "full_attention"]
    model = _made("gemma3", vision_config=_VISION, text_config=text, image_token_index=PICTURE, mm_tokens_per_image=4)
    torch.nn.init.normal_(model.model.multi_modal_projector.mm_input_projection_weight)
    return model, {**_prompt(length, 4, "token_type_ids"), "pixel_values": torch.randn(1, 3, 16, 16)}


def _qwen(kind, length, vision, **text):
    rope = {"rope_type": "default", "rope_theta": 1e4, "mrope_section": [2, 1, 1]}
    vision = {"depth": 2, "num_heads": 2, "patch_size": 2, "temporal_patch_size": 1, "initializer_range": 0.4, **vision}
    special = {"image_token_id": PICTURE, "video_token_id": 46, "vision_start_token_id": 45, "vision_end_token_id": 44}
    model = _made(kind, vision_config=vision, text_config={**_TEXT, "rope_parameters": rope, **text}, **special)
    pixels = {"pixel_values": torch.randn(24, 12), "image_grid_thw": torch.tensor([[1, 4, 6]])}
    return model, {**_prompt(length, 6, "mm_token_type_ids"), **pixels}


def qwen2_5_vl(length):
    """Its positions have three axes, and its vision encoder's Python depends on the picture's size."""
    vision = {"hidden_size": 16, "intermediate_size": 16, "out_hidden_size": 16, "window_size": 8}
    return _qwen("qwen2_5_vl", length, {**vision, "fullatt_block_indexes": [1]})


def qwen3_vl(length):
    """It adds the picture's features to the first layers too."""
    vision = {"hidden_size": 16, "intermediate_size": 16, "out_hidden_size": 16, "num_position_embeddings": 16}
    return _qwen("qwen3_vl", length, {**vision, "deepstack_visual_indexes": [0]}, head_dim=8)
