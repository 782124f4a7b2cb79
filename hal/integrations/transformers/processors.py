"""Tokenizers and processors, which make a model's inputs from text, images and audio, and stream its answer."""

from __future__ import annotations

import contextlib
import logging
import tempfile
from pathlib import Path
from typing import Any, Callable, Mapping, Sequence

from hal.errors import ArtifactError, InputError, summarize
from hal.integrations.transformers.loading import Checkpoint

log = logging.getLogger("hal")

_SETTINGS = (
    "tokenizer_config.json",
    "preprocessor_config.json",
    "processor_config.json",
    "tokenizer.json",
    "vocab.txt",
)


def find_processor(reference: str, trust: bool) -> Any:
    """The tokenizer or processor that comes with a checkpoint, or None."""
    import transformers

    checkpoint = Checkpoint.parse(reference)
    name = checkpoint.name

    def has(file: str) -> bool:
        with contextlib.suppress(OSError):
            return transformers.utils.cached_file(name, file, **checkpoint.pin) is not None
        return False

    if not any(map(has, _SETTINGS)):  # The library would make a tokenizer that has no vocabulary.
        return None
    try:
        return transformers.AutoProcessor.from_pretrained(name, **checkpoint.options(trust))
    except Exception as error:
        log.warning("the tokenizer or processor of %s does not load, and is left out: %s", name, summarize(error))
        return None


def tokenizer_of(processor: Any) -> Any:
    """The processor itself if it is a tokenizer; or else the tokenizer in it, or None."""
    return processor if hasattr(processor, "convert_tokens_to_ids") else getattr(processor, "tokenizer", None)


def processor_files(processor: Any) -> dict[str, bytes]:
    """The files that `save_pretrained` writes, by path."""
    if not hasattr(processor, "save_pretrained"):
        message = f"a {type(processor).__name__} cannot be saved as the processor: it has no save_pretrained"
        raise ArtifactError(message, help="pass a tokenizer or a processor from transformers")
    with tempfile.TemporaryDirectory() as folder:
        processor.save_pretrained(folder)
        files = [file for file in Path(folder).rglob("*") if file.is_file()]
        return {file.relative_to(folder).as_posix(): file.read_bytes() for file in sorted(files)}


def processor_from(files: Mapping[str, bytes]) -> Any:
    """The inverse of `processor_files`. It runs no code from the files."""
    try:
        import transformers

        with tempfile.TemporaryDirectory() as folder:
            for name, content in files.items():
                Path(folder, name).parent.mkdir(parents=True, exist_ok=True)
                Path(folder, name).write_bytes(content)
            return transformers.AutoProcessor.from_pretrained(folder, trust_remote_code=False, local_files_only=True)
    except Exception as error:
        raise ArtifactError(
            f"the artifact's tokenizer or processor does not load: {summarize(error)}",
            help="install transformers, in the version that saved it or a later one",
        ) from error


def tokenized(tokenizer: Any, texts: Sequence[str], length: int | None = None) -> dict[str, Any]:
    """The texts' tokens as one batch, padded to the longest text or to `length`. Nothing is cut off."""
    padding = "max_length" if length else len(texts) > 1
    if padding and tokenizer.pad_token is None:
        if tokenizer.eos_token is None:
            raise InputError("the tokenizer cannot pad texts to one length", help="give one text at a time")
        tokenizer.pad_token = tokenizer.eos_token  # The attention mask hides the padding.
    encoded = tokenizer(list(texts), padding=padding, max_length=length, truncation=False)
    if len({len(ids) for ids in encoded["input_ids"]} | ({length} if length else set())) > 1:
        longest = max(map(len, encoded["input_ids"]))
        raise InputError(
            f"a text has {longest} tokens, and the artifact takes {length}",
            help="shorten it, or compile the model with --dynamic",
            stage="inputs",
        )
    return dict(encoded.convert_to_tensors("pt"))


def prompt_inputs(tokenizer: Any, text: str, chat: bool) -> dict[str, Any]:
    """A prompt's tokens. With `chat`, the text is a user's message in the tokenizer's chat template, if any."""
    try:
        if chat and getattr(tokenizer, "chat_template", None):
            message = [{"role": "user", "content": text}]
            made = tokenizer.apply_chat_template(
                message, add_generation_prompt=True, return_tensors="pt", return_dict=True
            )
        else:
            made = tokenizer(text, return_tensors="pt")
    except Exception as error:
        raise InputError(
            f"the tokenizer refuses the prompt: {summarize(error)}", help="give plain UTF-8 text"
        ) from error
    if not made["input_ids"].numel():
        raise InputError("the prompt has no tokens", help="give some text")
    return {name: made[name] for name in ("input_ids", "attention_mask") if name in made}


def text_streamer(tokenizer: Any, on_token: Callable[[], None], on_text: Callable[[str], None]) -> Any:
    """A streamer for `generate` that reports each new token, and the text of each word once it is complete."""
    from transformers import TextStreamer

    class Streamer(TextStreamer):  # type: ignore[misc]
        def put(self, value: Any) -> None:
            if not self.next_tokens_are_prompt:
                on_token()
            super().put(value)

        def on_finalized_text(self, text: str, stream_end: bool = False) -> None:
            on_text(text)

    return Streamer(tokenizer, skip_prompt=True, skip_special_tokens=True)
