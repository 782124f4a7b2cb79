"""One prompt's way through an engine."""

from __future__ import annotations

import queue
import random
import sys
from dataclasses import dataclass, field
from typing import Callable, Collection

import torch
from torch import Tensor

from hal.jobs.generate.library import LAST_POSITION, Tokens, is_position, shape_of
from hal.jobs.generate.picker import Row


@dataclass(eq=False)
class Request:
    """Any thread may call `end`, and read `output`. All else belongs to the engine's thread."""

    row: Row
    prompt: Tokens
    """What the model takes for each token of the prompt, as one row."""
    max_new_tokens: int
    end_tokens: Collection[int]
    seed: int
    should_stop: Callable[[list[int]], bool] | None = None
    """From the ids so far: whether to stop, for another reason than the length or an end token."""
    process: Callable[[list[int], Tensor], Tensor] | None = None
    """From the ids so far and the logits, as one row: the logits to pick from. It runs on the host."""
    switch: int | None = None
    """Past this many tokens the model computes other keys, also for the earlier tokens."""
    rereads: bool = False
    """Whether the model then reads all of its tokens again."""
    output: queue.SimpleQueue[int | None] = field(default_factory=queue.SimpleQueue)
    """Each new token, and then None."""
    runs_alone: bool = False
    """Whether it was in a batch that failed, and has yet to show that it was not the cause."""
    _endings: list[str | BaseException] = field(default_factory=list)
    _uniforms: list[float] = field(default_factory=list)

    def __post_init__(self) -> None:
        self._random = random.Random(self.seed % 2**64)  # It would drop a seed's sign.

    @property
    def ids(self) -> list[int]:
        """The prompt, and the tokens generated so far."""
        return self.row.ids

    @property
    def ending(self) -> str | BaseException | None:
        """ "stop", "length", "cancelled" or an error; None until it has ended."""
        return self._endings[0] if self._endings else None

    def end(self, ending: str | BaseException) -> None:
        """Only the first call counts."""
        self._endings.append(ending)
        self.output.put(None)

    def add(self, token: int) -> None:
        """Hand a new token to the caller, and end if it is the last."""
        self.ids.append(token)
        self.output.put(token)
        try:
            if token in self.end_tokens or (self.should_stop and self.should_stop(self.ids)):
                self.end("stop")
            elif self.row.generated >= self.max_new_tokens:
                self.end("length")
        except BaseException as error:  # The caller's own code has raised it.
            self.end(error)

    def steps_alike(self) -> int:
        """How many more tokens it can take before it ends by length, or its steps need other arguments."""
        to_switch = sys.maxsize if self.switch is None or self.is_past_switch() else self.switch + 1 - len(self.ids)
        return min(self.max_new_tokens - self.row.generated, self.row.steps_alike(), to_switch)

    def is_past_switch(self) -> bool:
        """Whether its last token is past any `switch`."""
        return self.switch is not None and len(self.ids) > self.switch

    def uniform(self, number: int) -> float:
        """The random number with which the new token of this number is drawn. It depends on the seed alone."""
        while len(self._uniforms) <= number:
            self._uniforms.append(self._random.random())
        return self._uniforms[number]

    def tokens(self, start: int, end: int) -> dict[str, Tensor]:
        """What the model takes for these of its tokens. Generated ones go on from the prompt's last."""
        like = self.prompt["input_ids"]
        places = torch.arange(start, end, device=like.device)
        in_prompt = places.clamp(max=shape_of(self.prompt)[1] - 1)
        found = {name: tensor[:, in_prompt] for name, tensor in self.prompt.items()}
        for name in filter(is_position, found):
            found[name] += (places - in_prompt).view(-1, *[1] * (found[name].dim() - 2))
        return {**found, "input_ids": like.new_tensor([self.ids[start:end]])}

    def start_over(self) -> None:
        """Make all of its tokens the prompt, which the model then takes as one forward."""
        self.prompt = prompt = self.tokens(0, len(self.ids))
        if LAST_POSITION in prompt:
            prompt[LAST_POSITION].fill_(len(self.ids) - 1)
