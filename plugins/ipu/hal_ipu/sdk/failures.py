"""PopTorch's errors as hal's."""

from __future__ import annotations

import re
from contextlib import contextmanager
from pathlib import Path
from typing import Iterator

from hal import CompileError, ExecutionError, HalError, UnavailableError, UnsupportedOperatorError
from hal.plugin import Operator, summarize
from hal_ipu.errors import IncompatibleIPUConfigError
from hal_ipu.planning.plan import Plan
from hal_ipu.planning.validation import memory_advice
from hal_ipu.sdk.turns import could_not_acquire

_LOG = Path("poptorch_error.log")
"""Where PopTorch puts a long message."""


@contextmanager
def translating(plan: Plan, source: str | None, building: bool) -> Iterator[None]:
    """Whatever is raised gains `recovery_action`, which is PopTorch's, or None."""
    try:
        yield
    except HalError:
        raise
    except Exception as error:
        translated = _translate(error, plan, source, building)
        # PopTorch keeps this on the class, where its next error overwrites it.
        vars(translated)["recovery_action"] = getattr(error, "recovery_action", None)
        raise translated from error


def _translate(error: Exception, plan: Plan, source: str | None, building: bool) -> HalError:
    text, said = str(error), summarize(error)
    if f"See {_LOG} for details" in text and _LOG.is_file():
        text = _LOG.read_text(errors="replace")
        said = summarize(type(error)(text))
    kinds = {kind.__name__ for kind in type(error).__mro__}
    if "RecoverableError" in kinds:
        action = getattr(error, "recovery_action", "a reset")
        return ExecutionError(
            f"the IPU failed: {said}", code="ipu-fault", help=f"it needs {action}; then compile again"
        )
    if "UnrecoverableError" in kinds:
        return ExecutionError(f"the IPU failed: {said}", code="ipu-fault", help="the machine needs repair")
    if could_not_acquire(error):
        absent = "No IPU detected" in text or "No device found" in text
        return UnavailableError(
            f"{plan.reserved_ipus} IPUs could not be acquired: {said}",
            code="no-device" if absent else "device-busy",
            help="see what is there with gc-monitor; POPTORCH_WAIT_FOR_IPU=1 waits for busy IPUs",
        )
    if "out of memory" in text.lower():
        more = "; or use a smaller micro-batch or matmul_proportion"
        if plan.recomputes and not plan.settings.options.recompute_checkpoint_every_layer:
            more += "; or set recompute_checkpoint_every_layer=true"
        return CompileError(f"the model does not fit: {said}", code="ipu-memory", help=memory_advice(plan) + more)
    if "stream_memory_allocation_error" in text:
        help = "lower device_iterations or the micro-batch, or return smaller results"
        return CompileError(f"a call's inputs and results do not fit: {said}", code="ipu-memory", help=help)
    if "Unsupported ops found" in text or "Type inference failed" in text:
        names = list(dict.fromkeys(re.findall(r"\w+::\w+", text)))
        return UnsupportedOperatorError(
            f"PopTorch cannot compile {', '.join(names) or said}",
            operators=[Operator(name, "", "", "") for name in names],
            help="`hal check` names the modules that use them; rewrite those with other operators",
        )
    if not building:
        return ExecutionError(f"the run failed in PopTorch: {said}", help="see the chained exception")
    return IncompatibleIPUConfigError(
        f"PopTorch could not build the executor, so the model and the config may not match: {said}",
        notes=[
            f"the config came from {source or 'the options passed to hal'}",
            f"layers_per_ipu resolved to {plan.counts}",
        ],
        help="`hal check` shows the plan; the chained exception has PopTorch's own words",
    )
