"""How many layers go on each IPU."""

from __future__ import annotations

import itertools
from typing import Sequence


def expand(layers_per_ipu: Sequence[int], ipus: int, layers: int) -> list[int] | None:
    """Fill in each -1 as optimum-graphcore does: even shares, and all the remainder on the last. None if no fit."""
    if ipus == 1:
        return [layers]
    counts = [-1] * ipus if list(layers_per_ipu) == [-1] else list(layers_per_ipu)
    wild = [ipu for ipu, count in enumerate(counts) if count == -1]
    left = layers - sum(count for count in counts if count != -1)
    if left < 0 or (left and not wild):
        return None
    for ipu in wild:
        counts[ipu] = left // len(wild) + (left % len(wild) if ipu == wild[-1] else 0)
    return counts


def nearest_fit(layers_per_ipu: Sequence[int], layers: int) -> list[int]:
    """A valid list with the layers spread evenly. IPUs that were given no layers still get none."""
    used = [ipu for ipu, count in enumerate(layers_per_ipu) if count] or list(range(len(layers_per_ipu)))
    share, extra = divmod(layers, len(used))
    shares = {ipu: share + (rank >= len(used) - extra) for rank, ipu in enumerate(used)}
    return [shares.get(ipu, 0) for ipu in range(len(layers_per_ipu))]


def balance(sizes: Sequence[int], fixed: Sequence[int]) -> list[int]:
    """Layer counts that minimize the load of the fullest IPU, given what each IPU already holds."""
    before = [0, *itertools.accumulate(sizes)]
    # For each number of layers placed so far: the fullest load, the sum of squares to break ties, and the counts.
    best: dict[int, tuple[int, int, list[int]]] = {0: (0, 0, [])}
    for held in fixed:
        best = {
            end: min(
                (max(fullest, load), squares + load * load, [*counts, end - start])
                for start, (fullest, squares, counts) in best.items()
                if start <= end
                for load in [held + before[end] - before[start]]
            )
            for end in range(len(sizes) + 1)
        }
    return best[len(sizes)][2]
