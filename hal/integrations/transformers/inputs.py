"""Example inputs for a checkpoint, from its tokenizer or processor and from its config; and labels to train on."""

from __future__ import annotations

import inspect
import logging
from typing import Any, Iterator

import numpy
import torch
from torch import Tensor, nn

from hal.errors import InputError, summarize
from hal.frontend.calls import Binder
from hal.frontend.examples import example_arguments
from hal.integrations.transformers.processors import tokenizer_of

log = logging.getLogger("hal")

_TOKENS, _DECODER_TOKENS, _PIXELS, _AUDIO_SAMPLES = 128, 16, 224, 16_000
_TEXT = "One call takes a model to an accelerator, and gives the same answers or says why not. "
_MAKE_DECODER_TOKENS = ("ForSequenceClassification", "ForQuestionAnswering")
_LABELS = ("labels", "start_positions", "end_positions", "next_sentence_label", "sentence_order_label")
_LETTERS = 4


def default_inputs(model: Any, processor: Any) -> list[dict[str, Any]]:
    """Up to two examples: inputs from the processor, if the model takes them; and specs from the config."""
    found = []
    try:
        specs = specs_from_config(model)
    except Exception as error:  # Configs hold sizes in many forms.
        log.info("the config gives no example inputs: %s", summarize(error))
        specs = {}
    for inputs in _from_processor(model, processor) if processor is not None else ():
        try:
            with torch.no_grad():
                model(**inputs)
        except Exception as error:
            log.info("the model refuses what its processor gives: %s", summarize(error))
        else:
            found.append(inputs)
            break
    return [*found, specs] if specs else found


def prompts_for(model: Any, processor: Any) -> list[dict[str, Any]]:
    """Example inputs for `generate`: two tokens; or else audio or an image, with and without its attention mask."""
    name = model.main_input_name
    if name == "input_ids":
        ids = torch.zeros(1, 2, dtype=torch.long, device=model.device)
        return [{name: ids, "attention_mask": torch.ones_like(ids)}]
    if processor is not None:
        made = _processed(model, processor, return_attention_mask=True)
        main = {name: made[name].to(model.device, model.dtype)}
        return [main, *({**main, key: made[key].to(model.device)} for key in made if key == "attention_mask")]
    if name not in (specs := specs_from_config(model)):
        raise InputError(f"hal cannot make an example of {name}", help="call generate() once, first")
    return [{name: specs[name]}]


def specs_from_config(model: Any) -> dict[str, str]:
    """Specs of the model's main inputs, with the sizes that its config gives."""
    config, parameters = model.config, inspect.signature(model.forward).parameters
    floats = str(model.dtype).replace("torch.", "")
    vision = getattr(config, "vision_config", None) or getattr(config, "encoder", None) or config
    main, specs = _main_inputs(model), {}
    if "input_ids" in main:
        specs["input_ids"] = specs["attention_mask"] = f"int64[1,{_length(config, _TOKENS)}]"
    if "pixel_values" in main:
        size = getattr(vision, "image_size", None) or _PIXELS
        height, width = (size, size) if isinstance(size, int) else size[-2:]
        specs["pixel_values"] = f"{floats}[1,{getattr(vision, 'num_channels', 3)},{height},{width}]"
    if "input_features" in main and hasattr(config, "num_mel_bins") and hasattr(config, "max_source_positions"):
        specs["input_features"] = f"{floats}[1,{config.num_mel_bins},{2 * config.max_source_positions}]"
    if "input_values" in main:
        specs["input_values"] = f"{floats}[1,{_AUDIO_SAMPLES}]"
    # A classifier makes the decoder's tokens from the input, so it takes no decoder_input_ids.
    classifies = type(model).__name__.endswith("ForSequenceClassification")
    if specs and getattr(config, "is_encoder_decoder", False) and not classifies:
        specs["decoder_input_ids"] = f"int64[1,{_length(config, _DECODER_TOKENS)}]"
    return {name: spec for name, spec in specs.items() if name in parameters}


def _main_inputs(model: Any) -> set[str]:
    name = model.main_input_name
    both = hasattr(model.config, "vision_config") and hasattr(model.config, "text_config")
    return {*([name] if isinstance(name, str) else name), *(("input_ids", "pixel_values") if both else ())}


def _from_processor(model: Any, processor: Any) -> Iterator[dict[str, Any]]:
    """Candidate inputs that the processor makes, best first."""
    try:
        made = _processed(model, processor)
    except Exception as error:
        log.info("the processor gives no example inputs: %s", summarize(error))
        return
    parameters = inspect.signature(model.forward).parameters
    tensors = {name: value for name, value in made.items() if name in parameters and isinstance(value, Tensor)}
    inputs = {name: value.to(model.dtype) if value.is_floating_point() else value for name, value in tensors.items()}
    needs_decoder = getattr(model.config, "is_encoder_decoder", False) and "decoder_input_ids" in parameters
    if not needs_decoder or type(model).__name__.endswith(_MAKE_DECODER_TOKENS):
        yield inputs
    if needs_decoder:
        yield {**inputs, "decoder_input_ids": torch.arange(_length(model.config, _DECODER_TOKENS))[None]}


def _processed(model: Any, processor: Any, **audio_options: Any) -> Any:
    """The processor's output for a text, an image or a second of audio, whichever the model takes."""
    main, random = _main_inputs(model), numpy.random.RandomState(0)
    if main & {"input_values", "input_features"}:
        extractor = getattr(processor, "feature_extractor", processor)
        sound = random.uniform(-0.5, 0.5, extractor.sampling_rate).astype("float32")
        return extractor(sound, sampling_rate=extractor.sampling_rate, return_tensors="pt", **audio_options)
    picture = random.randint(0, 256, (_PIXELS, _PIXELS, 3), dtype="uint8")
    if main >= {"input_ids", "pixel_values"}:
        return processor(
            text=[f"{getattr(processor, 'image_token', '')}{_TEXT}"], images=[picture], return_tensors="pt"
        )
    if "pixel_values" in main:
        return getattr(processor, "image_processor", processor)(images=[picture], return_tensors="pt")
    length = _length(model.config, _TOKENS)
    return tokenizer_of(processor)([_TEXT * length], truncation=True, max_length=length, return_tensors="pt")


def _length(config: Any, wanted: int) -> int:
    text = getattr(config, "text_config", None) or config
    limits = [getattr(text, key, None) for key in ("max_position_embeddings", "max_target_positions")]
    # Some models reserve the first two positions.
    return min([wanted, *(limit - 2 for limit in limits if isinstance(limit, int) and limit > 2)])


def with_labels(model: nn.Module, inputs: Any) -> Any:
    """The inputs by name, with labels that fit the predictions; unchanged if the model takes none or has them."""
    args, kwargs = example_arguments(inputs, model, 1)
    given, parameters = Binder(model).named(args, kwargs), inspect.signature(model.forward).parameters
    wanted = [name for name in _LABELS if name in parameters]
    if not wanted or any(name in given for name in wanted):
        return inputs
    with torch.no_grad():
        result = model(**given)
    values = result.values() if isinstance(result, dict) else result if isinstance(result, tuple) else [result]
    logits: Tensor = next(each for each in values if isinstance(each, Tensor) and each.dim())
    labels = {name: torch.ones(len(logits), dtype=torch.long) for name in wanted}
    return {**given, **labels, **({"labels": _labels_for(model, logits)} if "labels" in wanted else {})}


def _labels_for(model: nn.Module, logits: Tensor) -> Tensor:
    problem = getattr(getattr(model, "config", None), "problem_type", None)
    if logits.shape[-1] == 1 or problem in ("regression", "multi_label_classification"):
        return torch.ones_like(logits)
    if type(model).__name__.endswith("ForCTC"):  # A transcript is shorter than its audio, and 0 is the blank.
        letters = torch.arange(min(_LETTERS, logits.shape[1])) % (logits.shape[-1] - 1) + 1
        return letters.repeat(len(logits), 1)
    class_dim = 1 if logits.dim() == 4 else logits.dim() - 1  # In an image, the classes are the channels.
    shape = [size for dim, size in enumerate(logits.shape) if dim != class_dim]
    return torch.randint(logits.shape[class_dim], shape, generator=torch.Generator().manual_seed(0))
