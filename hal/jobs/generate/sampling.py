"""From logits to a token, as one function of tensors. It runs compiled on an accelerator, and in PyTorch on a CPU."""

from __future__ import annotations

import math
from dataclasses import dataclass
from typing import NamedTuple, Sequence

import numpy
import torch
from torch import Tensor

from hal._torch.tracing import is_tracing

UNSEEN, IN_PROMPT, GENERATED = 0, 1, 2
"""What a row's history says of each token of the vocabulary."""


@dataclass(frozen=True)
class Sampling:
    """How one row's tokens are picked. The defaults pick the likeliest token."""

    do_sample: bool = False
    temperature: float = 1.0
    top_k: int = 0
    top_p: float = 1.0
    min_p: float = 0.0
    repetition_penalty: float = 1.0
    """Divides the logits of the tokens so far, those of the prompt too."""
    presence_penalty: float = 0.0
    frequency_penalty: float = 0.0
    """These two are subtracted from the logits of generated tokens: once, and once for each time."""
    suppressed: tuple[int, ...] = ()
    min_new_tokens: int = 0
    end_tokens: tuple[int, ...] = ()
    """They are suppressed until there are `min_new_tokens`."""


class Settings(NamedTuple):
    """The numbers of each row's `Sampling`, as columns."""

    do_sample: Tensor
    temperature: Tensor
    skipped: Tensor
    """The vocabulary's size, less `top_k`."""
    tail: Tensor
    """One less `top_p`; negative to keep every token."""
    min_p: Tensor
    repetition_penalty: Tensor
    presence_penalty: Tensor
    frequency_penalty: Tensor


def settings_matrix(rows: Sequence[Sampling], vocabulary: int) -> Tensor:
    """The `Settings`, side by side."""
    numbers = [
        (
            *(row.do_sample, row.temperature, max(vocabulary - (row.top_k or vocabulary), 0)),
            *(1 - row.top_p if row.top_p < 1 else -1, row.min_p),
            *(row.repetition_penalty, row.presence_penalty, row.frequency_penalty),
        )
        for row in rows
    ]
    return torch.tensor(numbers, dtype=torch.float32)


def flagged(tokens: Tensor, peaks: Tensor) -> Tensor:
    """The tokens; but where the highest score is not finite, `~token`, which is negative."""
    return torch.where(peaks.abs() < math.inf, tokens, -1 - tokens)


def pick(
    logits: Tensor, matrix: Tensor, noise: Tensor | None, history: Tensor | None, bias: Tensor | None
) -> tuple[Tensor, ...]:
    """For [rows, vocabulary] logits: the tokens as `flagged` gives them, the tokens, and any new history and bias.

    Without `noise` every row is greedy, and without a `history` and a `bias` no row has penalties.
    """
    settings, scores = Settings(*matrix.split(1, 1)), logits
    if history is not None and bias is not None:
        penalty = settings.repetition_penalty
        scores = torch.where(history == UNSEEN, scores, torch.where(scores < 0, scores * penalty, scores / penalty))
        scores = scores + bias
    peaks, tokens = scores.max(1, keepdim=True)
    if noise is not None:
        scores = scores / settings.temperature
        tokens, peaks = (
            torch.where(settings.do_sample > 0, _draw(scores, settings, noise), tokens),
            peaks / settings.temperature,
        )
    if history is None or bias is None:
        return flagged(tokens, peaks), tokens
    is_picked = torch.arange(logits.shape[1], device=logits.device) == tokens
    penalties = settings.frequency_penalty + settings.presence_penalty * (history != GENERATED)
    return flagged(tokens, peaks), tokens, history.masked_fill(is_picked, GENERATED), bias - penalties * is_picked


def _draw(scores: Tensor, settings: Settings, noise: Tensor) -> Tensor:
    """One token for each row. `noise` has a uniform number for each row, or an exponential one for each token.

    The second kind is what `torch.multinomial` draws, and gives the same tokens.
    """
    is_uniform = noise.shape[1] == 1
    if not scores.is_cpu or len(scores) > 1 or is_tracing():
        return _draw_from(_top(scores, scores.sort(1).values, settings), settings, noise, is_uniform)
    # On a CPU it pays to leave out all but the top k first, and NumPy sorts ten times as fast.
    row, skipped = scores[0].numpy(), int(settings.skipped)
    is_outside = row < (numpy.partition(row, skipped)[skipped] if skipped else -math.inf)
    columns = torch.from_numpy(numpy.flatnonzero(~is_outside))
    if settings.tail < 0:
        kept = scores[:, columns]
    else:
        ascending = torch.from_numpy(numpy.sort(row[~is_outside]))
        if not is_uniform and (ascending.diff() == 0).any():  # Eager's sort on a CPU has its own order for equals.
            columns = scores.masked_fill(torch.from_numpy(is_outside), -math.inf).sort().indices[0, -len(columns) :]
        kept = _top(scores[:, columns], ascending[None], settings._replace(skipped=settings.skipped * 0))
    return columns[_draw_from(kept, settings, noise if is_uniform else noise[:, columns], is_uniform)]


def _draw_from(scores: Tensor, settings: Settings, noise: Tensor, is_uniform: bool) -> Tensor:
    probabilities = scores.softmax(1)
    is_unlikely = probabilities < settings.min_p * probabilities.amax(1, keepdim=True)
    probabilities = scores.masked_fill(is_unlikely, -math.inf).softmax(1)
    if not is_uniform:
        return (probabilities / noise).argmax(1, keepdim=True)
    sums = probabilities.cumsum(1)
    # The first token past the noise. Should rounding leave none, the likeliest.
    is_past = (sums >= noise * sums[:, -1:]) & (probabilities > 0)
    return torch.where(is_past, 2.0, probabilities).argmax(1, keepdim=True)


def _top(scores: Tensor, ascending: Tensor, settings: Settings) -> Tensor:
    """The scores, with -inf outside the top k and the top p. Among equals, top-p drops the earlier tokens first."""
    kth = ascending.gather(1, settings.skipped.long())
    ascending = ascending.masked_fill(ascending < kth, -math.inf)
    dropped = (ascending.softmax(1).cumsum(1) <= settings.tail).sum(1, keepdim=True).clamp(max=scores.shape[1] - 1)
    least = ascending.gather(1, dropped)
    is_least, dropped_equals = scores == least, dropped - (ascending < least).sum(1, keepdim=True)
    is_dropped = (scores < torch.maximum(kth, least)) | (is_least & (is_least.cumsum(1) <= dropped_equals))
    return scores.masked_fill(is_dropped, -math.inf)
