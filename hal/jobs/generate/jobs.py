"""The jobs that generation compiles: encode, project, prefill and decode."""

from __future__ import annotations

import functools
from collections import Counter
from contextlib import suppress
from dataclasses import replace
from typing import Any, Mapping, Sequence

from torch import Tensor

from hal.compiler.example_trials import example_trials
from hal.compiler.job import Job, Role
from hal.compiler.reference import Reference, run_reference
from hal.compiler.selection import Selection
from hal.compiler.sizes.policies import exact_plan, padded_plan
from hal.errors import InputError
from hal.frontend.calls import Call
from hal.frontend.effects import names_of
from hal.frontend.source import Source
from hal.frontend.tensors import blank, spec_of
from hal.jobs.generate.library import PROJECT, STEP, Library, is_position, unsupported_cache_error
from hal.jobs.generate.sizes import ENCODER_LENGTHS
from hal.jobs.generate.trials import decode_trials, logits_of_random_tokens
from hal.sizes.plan import SizePlan

HINTS = {"generates": True, "lends_weights": True}
ONCE_PER_PROMPT = {**HINTS, "runs_seldom": True}
_SMALL = {"tokens": (1, 2), "mask": (1, 4), "cache": (2, 4)}
"""By argument of a step: a dimension, and its size in the eager run."""
_DECODE_ROLES = {"cache": Role.DONATED, "states": Role.DONATED, "memory": Role.RESIDENT}
_STEP_ROLES = {
    **_DECODE_ROLES,
    **dict.fromkeys(["tokens", "mask", "start", "logits"], Role.DONATED),
    **dict.fromkeys(["last", "slots"], Role.RESIDENT),
}


def encode_job(call: Call) -> Job:
    """The encoder, with its inputs padded to a few lengths."""
    return Job(example_trials, sizes=functools.partial(padded_plan, lengths=ENCODER_LENGTHS), hints=ONCE_PER_PROMPT)


def project_job(call: Call) -> Job:
    """Cross-attention's keys and values, which every step then reads."""
    return Job(example_trials, sizes=_step_plan, run_eager=_run_without_effects, hints=ONCE_PER_PROMPT)


def decode_job(library: Library, call: Call) -> Job:
    """One token for each row. The cache is donated. With `STEP`, every other argument and result is a buffer too."""
    is_chained = call.spec.entry == STEP

    def sizes(reference: Reference) -> SizePlan:
        plan = _step_plan(reference)
        if plan.why:
            _refuse_late_changes(library, reference)
        return plan

    return Job(
        functools.partial(decode_trials, library),
        roles=roles_by_argument(call, _STEP_ROLES if is_chained else _DECODE_ROLES),
        resident_results=[0] * is_chained,
        sizes=sizes,
        run_eager=_run_small_step,
        hints=HINTS,
        typical_results=functools.partial(logits_of_random_tokens, library),
    )


def prefill_job(library: Library, call: Call) -> Job:
    """A chunk of a prompt. It is the decode step for many tokens, and shares that step's symbolic graph."""
    return replace(decode_job(library, call), hints=ONCE_PER_PROMPT)


def roles_by_argument(call: Call, roles: Mapping[str, Role]) -> list[Role]:
    """The role of each flat tensor, from that of the argument which holds it. The default is data."""
    return [roles.get(name.partition("[")[0], Role.DATA) for name in call.spec.tensor_names()]


def summarize_step(arguments: Mapping[str, Any]) -> dict[str, str]:
    """A step's arguments for a report, without a line for each layer."""
    layers, memory = list(arguments["cache"].values()), arguments["memory"]
    tensors = {**arguments["tokens"], **({"encoder_states": memory["states"]} if memory else {})}
    tensors.update({"encoder_mask": memory["mask"]} if "mask" in memory else {})
    shapes = Counter(spec_of(tensors[0]) for tensors in layers)
    parts = [f"{count} layers of {shape}" for shape, count in shapes.items()]
    parts += [f"{len(arguments['states'])} recurrent states"] if "states" in arguments else []
    flags = dict.fromkeys(arguments["outputs"], "True")
    return {**{name: spec_of(tensor) for name, tensor in tensors.items()}, "cache": ", ".join(parts), **flags}


def _step_plan(reference: Reference) -> SizePlan:
    """The batch size and the number of tokens vary. A recurrent model has other code for one token than for many."""
    call = reference.call
    is_recurrent = call.spec.entry != PROJECT and "states" in call.arguments()[1]
    only_rows = ("start", "slots", "logits", *(("states", "tokens") if is_recurrent else ()))

    def varying(name: str, rank: int) -> tuple[int, ...]:
        if name.partition("[")[0] in only_rows:
            return (0,)[:rank]
        return (0, 2) if rank == 4 else (0, 1) if rank > 1 else ()  # Keys and values have their tokens in dimension 2.

    return exact_plan(reference, [varying(name, t.dim()) for name, t in zip(call.spec.tensor_names(), call.tensors)])


def _run_without_effects(selection: Selection, source: Source, call: Call) -> Reference:
    reference = run_reference(selection, source, call)
    if names := ", ".join(names_of([write.effect.path for write in reference.results.writes])):
        raise unsupported_cache_error(f"its forward also writes to {names:.200}, which would see padded steps")
    return reference


def _run_small_step(selection: Selection, source: Source, call: Call) -> Reference:
    """A step's KV cache is large, so eager runs on a small one. The reference's call has the program's sizes."""
    small = call.with_tensors(list(map(_small, call.spec.tensor_names(), call.tensors))) if source.live else call
    try:
        reference = _run_without_effects(selection, source, small)
    except InputError as error:
        if error.stage != "eager" or error.__cause__ is None:
            raise
        problem = f"with one of a fixed size, {error.message.partition(': ')[2]}"
        raise unsupported_cache_error(problem, tuple(note for note in error.notes if note.startswith("at "))) from error
    _refuse_changes([*reference.source.state, *["its inputs"] * len(reference.results.mutated)])
    run = reference.run
    if selection.precision is not None:  # The tolerance must follow the model's own dtypes, not its cache's.
        own = {parameter.dtype for parameter in source.model.parameters()}
        run = replace(run, dtypes=own | (run.dtypes - {selection.precision}))
    return replace(reference, call=call.copied(), run=run, outlines=())


def _small(name: str, tensor: Tensor) -> Tensor:
    shape = list(tensor.shape)
    if (argument := name.partition("[")[0]) in _SMALL:
        dim, size = _SMALL[argument]
        shape[dim] = min(shape[dim], size)
    return blank(shape, tensor.dtype, tensor.device)


def _refuse_late_changes(library: Library, reference: Reference) -> None:
    """A model whose Python depends on values may rescale its own tensors, once past its last position."""
    example, far = reference.example, 2 * (library.max_positions(reference.source.model) or 0)
    names = example.spec.tensor_names()
    tensors = [tensor + far if is_position(name) else tensor for name, tensor in zip(names, example.tensors)]
    with suppress(InputError):  # The model takes no such positions.
        _refuse_changes(reference.source.run_eager(example.with_tensors(tensors)).written)


def _refuse_changes(changed: Sequence[str]) -> None:
    if changed:
        raise unsupported_cache_error(f"its forward also changes {changed[0]}, which generations would share")
