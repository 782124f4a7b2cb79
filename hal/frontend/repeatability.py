"""Whether a call's answer depends on random numbers, and whose they are."""

from __future__ import annotations

from typing import Sequence

from torch import Tensor

from hal.frontend.eager import EagerRun
from hal.frontend.isolation import PrivateRng, reseed, reseed_host
from hal.frontend.tensors import agree

_SEEDS = (1, 2, 3)


def check_randomness(run: EagerRun, inputs: Sequence[Tensor]) -> None:
    """Set `run.random` by trying other seeds. To draw numbers is not enough: layer drop does so in eval mode."""
    if run.drew_on_host or run.drew_past_hal:
        # The extremes also reach a branch that is seldom taken.
        depends = run.drew_past_hal or any(_differs(run, inputs, 0, seed) for seed in ("lowest", "highest", *_SEEDS))
        run.spec = run.spec._replace(draws_in_python=depends)
    run.random = run.spec.draws_in_python or (run.uses_rng and any(_differs(run, inputs, seed, 0) for seed in _SEEDS))


def _differs(run: EagerRun, inputs: Sequence[Tensor], seed: int, host_seed: int | str) -> bool:
    """Whether another run gives other results than the first, which had the seed 0."""
    first = [result.clone() for result in run.results]
    reseed(seed)
    reseed_host(host_seed)
    try:
        with PrivateRng():
            return not agree(first, run.module.forward(*inputs))
    except Exception:
        return True
