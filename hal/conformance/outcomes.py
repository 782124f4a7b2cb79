"""Running one case, and judging how it ended."""

from __future__ import annotations

import random
import time
import traceback
import warnings
from dataclasses import dataclass
from fnmatch import fnmatchcase
from typing import Any, Literal, Mapping

import torch

from hal.conformance.case import Case, Excluded, Subject, Wrong
from hal.errors import (
    CompilerCrashError,
    CompileTimeoutError,
    ExecutionError,
    HalError,
    PluginError,
    UnsupportedOperatorError,
    VerificationError,
)
from hal.registry.loading import registry

Outcome = Literal["pass", "fallback", "unsupported", "wrong", "crash", "timeout", "excluded"]

_MAY_BE_REFUSED = ("op_db/", "gradients/", "training/")
"""Cases that a backend may refuse: the wide mode only measures coverage, and a backend need not train."""


@dataclass
class Result:
    """How a case ended. `problem` says why that outcome fails the suite, if it does."""

    name: str
    outcome: Outcome
    detail: str = ""
    signal: str | None = None
    stderr: str = ""
    seconds: float = 0.0
    basic: bool = False
    known: str | None = None
    problem: str | None = None


def run_case(case: Case, config: Mapping[str, Any]) -> Result:
    """Run a case in this process: first without fallback, and again with fallback if operators are missing."""
    started = time.perf_counter()
    result, error = _attempt(case, {**config, "fallback": False})
    if isinstance(error, UnsupportedOperatorError) and registry().find(config["backend"].lower()).backend.fallback:
        again, _ = _attempt(case, {**config, "fallback": True})
        result = Result(case.name, "fallback", result.detail) if again.outcome == "pass" else again
    result.seconds = time.perf_counter() - started
    return result


def judge(result: Result, case: Case, known_failures: Mapping[str, str]) -> Result:
    """Fill in `basic`, `known` and, if the outcome is not acceptable, `problem`."""
    result.basic = case.basic
    result.known = next((why for pattern, why in known_failures.items() if fnmatchcase(case.name, pattern)), None)
    if result.outcome == "wrong" and not (case.subnormal and result.known is not None):
        result.problem = "the result is wrong" + ", which cannot be listed as known" * (result.known is not None)
    elif case.basic and result.outcome != "pass":
        result.problem = "every backend must pass this case, without fallback"
    elif result.known is not None and result.outcome == "pass":
        result.problem = "unexpected pass: it is listed as a known failure"
    elif result.known is None and result.outcome in ("crash", "timeout", "unsupported"):
        refusal_allowed = result.outcome == "unsupported" and case.name.startswith(_MAY_BE_REFUSED)
        result.problem = None if refusal_allowed else "it is not listed as a known failure"
    return result


def _attempt(case: Case, config: Mapping[str, Any]) -> tuple[Result, Exception | None]:
    subject = Subject(config)
    random.seed(0)
    torch.manual_seed(0)
    try:
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")
            case.run(subject)
    except Exception as error:
        return _result_of(case, error), error
    finally:
        subject.close()
    return Result(case.name, "pass"), None


def _result_of(case: Case, error: Exception) -> Result:
    if isinstance(error, (Excluded, Wrong)):
        return Result(case.name, "excluded" if isinstance(error, Excluded) else "wrong", str(error))
    if not isinstance(error, HalError):
        return Result(case.name, "crash", repr(error), stderr=traceback.format_exc())
    detail = "; ".join([error.message, *error.notes[:1]])
    if isinstance(error, CompilerCrashError):
        return Result(case.name, "crash", error.message, error.signal, error.stderr)
    if isinstance(error, VerificationError):
        return Result(case.name, "wrong", detail)
    if isinstance(error, CompileTimeoutError):
        return Result(case.name, "timeout", detail)
    return Result(case.name, "crash" if isinstance(error, (ExecutionError, PluginError)) else "unsupported", detail)
