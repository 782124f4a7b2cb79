"""The decoding loop of `generate`, with each token picked on the device."""

from __future__ import annotations

from collections import deque
from typing import Any, Generator, Iterator, Sequence

import torch
from torch import Tensor

from hal.errors import InputError
from hal.frontend.tensors import padded
from hal.jobs.generate.decoder import Decoder
from hal.jobs.generate.library import Tokens, is_position
from hal.jobs.generate.picker import Picker, Row
from hal.runtime.buffer import Buffer


class DecodingLoop:
    """Goes on from a prompt whose logits the decoder has left on the device, and adds each token to its row."""

    def __init__(self, decoder: Decoder, rows: Sequence[Row], tokens: Tokens, mask: Tensor, runs_ahead: bool) -> None:
        """`tokens` and `mask` are the next step's, but for the input ids.

        If it `runs_ahead`, each step is launched before the one before it is read.
        """
        self._decoder, self._rows, self._tokens, self._mask, self._ahead = decoder, rows, tokens, mask, int(runs_ahead)
        self._first = decoder.length
        self._unread: deque[tuple[Buffer, Any]] = deque()
        """The picked tokens of each step that is not read yet, with the state of the random generator before it."""

    def tokens(self, count: int) -> Generator[list[int], None, None]:
        """Up to `count` times, the next token of each row. Close it to take back any step that has run ahead."""
        decoder, first = self._decoder, self._first
        try:
            self._pick(self._picker(), 0)
            yield self._read()
            while (remaining := first + count - 1 - decoder.length) > 0:
                yield from self._while_alike(remaining)
        finally:
            if self._unread:
                decoder.cache.length -= len(self._unread)
                self._random_state(self._unread[0][1])

    def _while_alike(self, remaining: int) -> Iterator[list[int]]:
        """Steps that hand their results on, until the cache must grow or the rules for picking change."""
        decoder, rows, length = self._decoder, self._rows, self._decoder.length
        sizes, picker = decoder.planner().decode(length + 1), self._picker()
        tokens = {name: each + (length - self._first) * is_position(name) for name, each in self._tokens.items()}
        tokens["input_ids"] = tokens["input_ids"].new_tensor([row.ids[-1:] for row in rows])
        mask = padded(self._mask - 1, (len(rows), length + 1)) + 1
        inputs = decoder.inputs_for(sizes, tokens, mask)
        for _ in range(min(remaining, sizes.capacity - length, *(row.steps_alike() for row in rows))):
            with decoder.explaining_length(decoder.length + 1):
                decoder.run(sizes, tokens, inputs)
            self._pick(picker, len(self._unread))
            while len(self._unread) > self._ahead:
                yield self._read()
        while self._unread:
            yield self._read()

    def _picker(self) -> Picker:
        decoder = self._decoder
        assert decoder.cache.sizes is not None
        return Picker(
            decoder.programs.dispatcher, self._rows, decoder.cache.sizes.batch, decoder.cache.layout.vocabulary
        )

    def _pick(self, picker: Picker, unread: int) -> None:
        assert self._decoder.latest is not None
        step, inputs = self._decoder.latest
        noise, state = None, self._random_state() if picker.samples and unread else None
        if picker.samples:  # The numbers that `torch.multinomial` would draw.
            shape = len(self._rows), self._decoder.cache.layout.vocabulary
            noise = torch.empty(shape, dtype=torch.float32, device=self._mask.device).exponential_()
        if picker.is_needed:
            picker.pick(step, inputs, noise)
        self._unread.append((inputs.picked, state))

    def _read(self) -> list[int]:
        with self._decoder.explaining_length(self._decoder.length - len(self._unread) + 1):
            picked = self._unread.popleft()[0].read()[: len(self._rows), 0].tolist()
        if any(token < 0 and row.sampling.do_sample for token, row in zip(picked, self._rows)):
            raise not_finite_error()
        tokens = [max(token, ~token) for token in picked]
        for row, token in zip(self._rows, tokens):
            row.ids.append(token)
        return tokens

    def _random_state(self, restored: Tensor | None = None) -> Tensor:
        """The state of PyTorch's generator for the tokens' device, after setting it to `restored`, if given."""
        device = self._mask.device
        module, place = (torch, ()) if device.type == "cpu" else (getattr(torch, device.type), (device,))
        if restored is not None:
            module.set_rng_state(restored, *place)
        state: Tensor = module.get_rng_state(*place)
        return state


class NotFiniteError(InputError, RuntimeError):
    """Eager's sampling raises a `RuntimeError` for such logits."""


def not_finite_error() -> NotFiniteError:
    """The error for logits from which no token can be picked."""
    return NotFiniteError(
        "no token can be picked: the logits hold a NaN or an infinity, or every token is ruled out",
        help="try a higher precision, or settings that leave a token to pick",
        stage="run",
    )
