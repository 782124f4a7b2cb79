"""Whether the same call gives the same answer again: random numbers, and state that forward keeps in Python."""

from __future__ import annotations

from typing import Any, Mapping, Sequence

import torch
from torch import Tensor

from hal.errors import CompileError, HalWarning
from hal.model.eager import EagerRun
from hal.model.entries import original_of
from hal.model.flat import python_state_error
from hal.model.isolation import OwnRandomNumbers, reseed
from hal.model.survey import PLAIN, Path, Survey
from hal.model.tensors import agree
from hal.torch_internals import HOOK_TABLES, MODULE_TABLES

_SEEDS = 3


def check_randomness(run: EagerRun, inputs: Sequence[Tensor]) -> None:
    """Set `run.random` by trying other seeds. To draw numbers is not enough: layer drop does so in eval mode."""
    if run.drew or run.drew_on_host:
        run.random = any(_differs(run, inputs, seed) for seed in range(1, 1 + _SEEDS))
    if run.random and run.drew_on_host and not run.written and any(_differs(run, inputs) for _ in range(_SEEDS)):
        message = "forward depends on Python's or NumPy's random numbers, which a compiler fixes at their first values"
        run.warnings.append(HalWarning(message, code="python-state", help="draw them with torch.rand"))


def check_python_state(run: EagerRun, inputs: Sequence[Tensor], before: Survey, trains: bool) -> None:
    """Raise if attributes that forward sets change its next answer. As a cache they are harmless."""
    after = Survey(original_of(run.module.model))
    changed = {path for path in after.changed_since(before) if path[0][1] not in MODULE_TABLES or len(path) > 1}
    values = {path: after.entries[path].value for path in changed if path in after.entries}
    if trains:
        _refuse_escapes(values, before)
    extended = {path for path, value in values.items() if isinstance(value, dict) and path in before.entries}
    hooks = {path for path in changed if len(path) == 1 and path[0][1] in HOOK_TABLES}  # These stay guarded.
    run.reads = run.reads._replace(written=frozenset(changed - extended), extended=frozenset(extended - hooks))
    if any(isinstance(value, torch.Generator) for value in values.values()):
        run.random = True
        return
    if not changed or (run.random and (run.drew_on_host or not trains)):
        return
    if _differs(run, inputs):
        raise python_state_error(_names(changed))
    still_changing = Survey(original_of(run.module.model)).changed_since(after)
    # A number that forward sets only once, such as a default, is still the caller's to change.
    settled = {path for path, value in values.items() if isinstance(value, PLAIN)} - still_changing
    run.reads = run.reads._replace(written=run.reads.written - settled)
    for path in still_changing.intersection(values):
        if len(path) == 1 and path[0][0] in after.modules and type(values[path]) in (int, float):
            # A count may show only after many calls, as in a warm-up; so try it far ahead.
            attributes = vars(after.modules[path[0][0]])
            attributes[path[0][1]] += 10**9
            if _differs(run, inputs):
                raise python_state_error(_names({path}))
            attributes[path[0][1]] = values[path]
    still_changing |= {path for path, value in values.items() if len(path) == 1 and isinstance(value, Tensor)}
    own = {path for path in still_changing if not any(isinstance(key, tuple) for key in path[1:])}  # Not a function's.
    if own:
        run.warnings.append(left_alone_warning(_names(own)))


def left_alone_warning(names: Sequence[str]) -> HalWarning:
    """For attributes that eager would set in each call."""
    message = f"forward sets attributes that the compiled model leaves alone: {', '.join(names):.300}"
    return HalWarning(message, code="python-state", help="return what you need to see")


def _refuse_escapes(values: Mapping[Path, Any], before: Survey) -> None:
    """A tensor that forward leaves behind would be stale, or missing, in a loss that takes it from there."""
    for path in (path for path, value in values.items() if isinstance(value, Tensor)):
        was_number = path in before.entries and type(before.entries[path].value) in (int, float)
        if path[0][1] in HOOK_TABLES or (was_number and values[path].requires_grad):
            who = f"a hook on {path[0][0] or 'the model'}" if path[0][1] in HOOK_TABLES else "forward"
            raise CompileError(
                f"{who} keeps a tensor for later, which a compiled model would not renew: {_names({path})[0]}",
                code="python-state",
                help="return it from forward; or keep it in a module's attribute that holds a tensor from the start",
            )


def _differs(run: EagerRun, inputs: Sequence[Tensor], seed: int = 0) -> bool:
    """Whether another run gives other results than the first, which had the seed 0."""
    first = [result.clone() for result in run.results]
    reseed(seed)
    try:
        with OwnRandomNumbers():
            return not agree(first, run.module(*inputs))
    except Exception:
        return True


def _names(changed: set[Path]) -> list[str]:
    def name(path: Path) -> str:
        owner, key = path[0]
        variables = [key[0] for key in path[1:] if isinstance(key, tuple)]
        return variables[-1] if variables else f"{getattr(owner, '__name__', owner)}.{key}".lstrip(".")

    return sorted(set(map(name, changed)))
