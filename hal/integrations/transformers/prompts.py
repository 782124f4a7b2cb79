"""Text into and out of `generate`."""

from __future__ import annotations

from typing import Any, Callable

from hal.errors import InputError, summarize


def prompt_inputs(tokenizer: Any, text: str, chat: bool) -> dict[str, Any]:
    """With `chat`, the text is a user's message in the tokenizer's template, if it has one."""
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
    """It tells of each new token, and of each word once it is whole."""
    from transformers import TextStreamer

    class Streamer(TextStreamer):  # type: ignore[misc]
        def put(self, value: Any) -> None:
            if not self.next_tokens_are_prompt:
                on_token()
            super().put(value)

        def on_finalized_text(self, text: str, stream_end: bool = False) -> None:
            on_text(text)

    return Streamer(tokenizer, skip_prompt=True, skip_special_tokens=True)
