"""The outcome of a run's checks, which stays on the device until something needs it."""

from __future__ import annotations

from typing import Any, Iterable, Mapping, Sequence

from torch import Tensor

from hal import InputError
from hal.plugin import IndexRangeError
from hal_mhlo.interface import Check
from hal_mhlo.runtimes.runtime import Runtime

MOST_PENDING = 64
"""How many runs' flags a handle carries. Past that the oldest are read, which waits for that run alone."""


class Flags:
    """One run's buffer of flags: 1 for each check that passed."""

    def __init__(self, buffer: Any, like: Tensor, checks: Sequence[Check], sources: Mapping[str, str]) -> None:
        self._buffer, self._like, self._checks, self._sources = buffer, like, checks, sources
        self.known_to_pass = False

    def error(self, runtime: Runtime) -> InputError | None:
        """The error for the first check that failed, if any did. It waits for the run."""
        if not self.known_to_pass:
            values = runtime.download(self._buffer, self._like, last_use=True).tolist()
            if not all(values):
                return failure(values, self._checks, self._sources)
            self.known_to_pass = True
        return None


Pending = tuple[Flags, ...]
"""The flags of the runs that a handle depends on. A run comes after the runs whose results it took."""


def failure(values: list[int], checks: Sequence[Check], sources: Mapping[str, str]) -> InputError:
    """The error for the first flag that is 0. `sources` has the model's line for each captured node."""
    check = checks[values.index(0)]
    return (IndexRangeError if check.is_index else InputError)(
        check.message,
        notes=[sources[check.node]] if check.node and check.node in sources else [],
        help="check the inputs' values: eager PyTorch refuses them too",
    )


def merged(groups: Iterable[Pending]) -> Pending:
    """Each run's flags once, without those that are known to pass."""
    distinct = {id(group): group for group in groups}.values()  # The results of one run share a tuple.
    return tuple({flags: None for group in distinct for flags in group if not flags.known_to_pass})


def bounded(pending: Pending, runtime: Runtime) -> Pending:
    """At most `MOST_PENDING` flags. A failure among the oldest is all that is kept, as it is the one to raise."""
    for flags in pending[:-MOST_PENDING]:
        if flags.error(runtime):
            return (flags,)
    return pending[-MOST_PENDING:]


def raise_first_failure(pending: Pending, runtime: Runtime) -> None:
    """Read the flags, which waits for their runs."""
    for flags in pending:
        if error := flags.error(runtime):
            raise error
