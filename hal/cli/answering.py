"""`hal generate`: streaming the answer to a prompt, and timing it."""

from __future__ import annotations

import time
from dataclasses import dataclass
from typing import Any, Callable

from hal.api.module import CompiledModel
from hal.errors import InputError
from hal.integrations.transformers.processors import prompt_inputs, text_streamer, tokenizer_of


@dataclass
class Answer:
    """`first_token_seconds` includes any compilation. `tokens_per_second` leaves out the first token."""

    text: str
    prompt_tokens: int
    new_tokens: int
    first_token_seconds: float
    tokens_per_second: float
    compilations: int

    def __str__(self) -> str:
        compiling = ", compilation included" * bool(self.compilations)
        speed = f"{self.new_tokens} tokens, {self.tokens_per_second:.1f} tokens/s"
        speed = speed if self.new_tokens > 1 else "1 token"
        return f"{speed}; time to first token {self.first_token_seconds:.2f} s{compiling}"


def answer(
    compiled: CompiledModel, processor: Any, prompt: str, limit: int, chat: bool, show: Callable[[str], None]
) -> Answer:
    """Generate with the model's own generation config, but with one beam, since beams cannot be streamed."""
    generate, tokenizer = compiled.generate, tokenizer_of(processor)
    if compiled.main_input_name != "input_ids":
        message = f"the model takes {compiled.main_input_name}, not text"
        raise InputError(message, help="call generate() on it from Python", stage="inputs")
    if tokenizer is None:
        help = "name a checkpoint that has one, or save the artifact with one: fast.save(path, tokenizer)"
        raise InputError("the model has no tokenizer, so it takes no text", help=help, stage="inputs")
    inputs = {name: tensor.to(compiled.device) for name, tensor in prompt_inputs(tokenizer, prompt, chat).items()}
    parts: list[str] = []
    times = [time.perf_counter()]

    def on_text(text: str) -> None:
        parts.append(text)
        show(text)

    streamer = text_streamer(tokenizer, lambda: times.append(time.perf_counter()), on_text)
    generate(**inputs, max_new_tokens=limit, max_length=None, num_beams=1, num_return_sequences=1, streamer=streamer)
    later = times[1:] if len(times) > 2 else times
    speed = (len(later) - 1) / (later[-1] - later[0])
    counts = inputs["input_ids"].shape[1], len(times) - 1
    return Answer("".join(parts), *counts, times[1] - times[0], speed, compiled.report.compilations)
