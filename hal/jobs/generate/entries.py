"""The names by which calls and artifacts refer to generation's jobs."""

from __future__ import annotations

from functools import partial

from hal.compiler.job import Job, define_job
from hal.frontend.calls import Call
from hal.frontend.entries import Entry
from hal.jobs.generate.jobs import decode_job, encode_job, prefill_job, project_job, summarize_step
from hal.jobs.generate.library import DECODE, ENCODE, PROJECT, STEP, Library
from hal.jobs.generate.step import decode, step


def define_jobs(library: Library) -> None:
    """Let calls name generation's entries, which the library runs."""

    def step_job(call: Call) -> Job:
        is_prefill = call.tensors[0].shape[1] > 1  # The first flat argument holds the tokens.
        return prefill_job(library, call) if is_prefill else decode_job(library, call)

    define_job(ENCODE, encode_job, Entry(library.encode))
    define_job(PROJECT, project_job, Entry(library.project))
    for name, function in ((STEP, step), (DECODE, decode)):
        define_job(name, step_job, Entry(partial(function, library), summarize_step, has_blank_examples=True))
