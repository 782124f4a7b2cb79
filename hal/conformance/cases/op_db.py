"""The wide mode: PyTorch's own operator database. A case is one operator in one dtype."""

from __future__ import annotations

import contextlib
import copy
import functools
import itertools
from typing import Any, Callable, Sequence

import torch
from torch import Tensor

from hal._torch.eager import operator_database, tree_flatten, tree_unflatten
from hal.conformance.case import Case, Excluded, Function, Subject, Wrong, expect, tensors_of
from hal.conformance.cases.training import exclude_without_graphs, gradients_of
from hal.errors import (
    CompilerCrashError,
    CompileTimeoutError,
    ConfigError,
    HalError,
    UnavailableError,
    suggest,
    summarize,
)

SAMPLES = 5
_RESIDUE = 1e-5
"""The absolute error allowed where a gradient's terms cancel, for grad_outputs near 1: `assert_close`'s atol."""
DTYPES = ("float32", "int64", "bool", "bfloat16")


class _Sample:
    """One call, with its tensors as the only arguments."""

    def __init__(self, info: Any, sample: Any) -> None:
        self._operator = info.get_op()
        self._leaves, self._structure = tree_flatten((sample.input, sample.args, sample.kwargs))
        self.tensors = [leaf for leaf in self._leaves if isinstance(leaf, Tensor)]

    def __call__(self, *tensors: Tensor) -> Any:
        given = iter(tensors)
        leaves = [next(given) if isinstance(leaf, Tensor) else leaf for leaf in self._leaves]
        first, args, kwargs = tree_unflatten(leaves, self._structure)
        return self._operator(first, *args, **kwargs)

    def fresh(self) -> list[Tensor]:
        """Copies of the sample's tensors, with the same strides."""
        return [copy.deepcopy(each.detach()).requires_grad_(each.requires_grad) for each in self.tensors]

    def eager(self, convert: Any = lambda tensor: tensor) -> Any:
        return self(*map(convert, self.fresh()))


def cases(dtypes: Sequence[str], gradients: bool = False) -> list[Case]:
    """A case for each operator that the CPU has in each dtype; or for the gradients of each that has some."""
    for name in dtypes:
        if not isinstance(getattr(torch, name, None), torch.dtype):
            raise ConfigError(f"{name!r} is not a dtype", code="invalid-value", help=suggest(name, DTYPES))
    try:
        op_db = operator_database()
    except ImportError as error:
        raise UnavailableError(
            f"PyTorch's operator database does not import: {summarize(error)}",
            code="sdk-missing",
            help="pip install expecttest",
        ) from error
    family = "op_db/gradients" if gradients else "op_db"
    return [
        Case(
            f"{family}/{name}/{info.name}{'.' * bool(info.variant_test_name)}{info.variant_test_name}",
            functools.partial(_run_with_gradients if gradients else _run, info, dtype),
        )
        for name, dtype in ((name, getattr(torch, name)) for name in dtypes)
        for info in op_db
        if dtype in info.supported_dtypes("cpu")
        and not (gradients and not (info.supports_autograd and dtype in info.supported_backward_dtypes("cpu")))
    ]


def _run(info: Any, dtype: torch.dtype, subject: Subject) -> None:
    samples = _deterministic_samples(info, dtype)
    try:
        _check(samples, subject)
    except (CompilerCrashError, CompileTimeoutError):
        raise
    except HalError:
        # Only what torch.export itself refuses is left out of the count.
        exportable = [sample for sample in samples if _exports(sample)]
        if not exportable:
            raise Excluded("no sample exports") from None
        if len(exportable) == len(samples):
            raise
        _check(exportable, subject)


def _run_with_gradients(info: Any, dtype: torch.dtype, subject: Subject) -> None:
    exclude_without_graphs(subject)
    samples = list(filter(_has_gradients, _deterministic_samples(info, dtype, requires_grad=True)))
    if not samples:
        raise Excluded("eager gives no sample a dense gradient")
    try:
        _check_gradients(samples, subject)
    except (CompilerCrashError, CompileTimeoutError):
        raise
    except HalError as error:
        try:
            with torch.no_grad():
                subject.compile(_all_of(samples), tuple(sample.fresh() for sample in samples), fallback=False)
        except HalError:
            raise Excluded("its forward does not compile whole") from None
        raise error


def _has_gradients(sample: _Sample) -> bool:
    try:
        result, gradients = _with_gradients([sample], _all_of([sample]))
    except Exception:
        return False
    tensors = [*tensors_of(result), *sample.tensors, *gradients]
    return any(each.requires_grad for each in tensors_of(result)) and not any(each.is_sparse for each in tensors)


def _check_gradients(samples: list[_Sample], subject: Subject) -> None:
    eager = functools.partial(_with_gradients, samples, _all_of(samples))
    results, gradients = _with_gradients(samples, subject.compile(_all_of(samples), gradients=True))
    expected = eager()
    without_residue = [
        got.where((got - want).abs().gt(_RESIDUE) | got.isnan() | ~want.isfinite(), want)
        for got, want in zip(gradients, expected[1])
    ]
    _expect((results, without_residue), expected, "(results, gradients)", eager)


def _with_gradients(samples: list[_Sample], model: Any, convert: Any = lambda tensor: tensor) -> Any:
    groups = [list(map(convert, sample.fresh())) for sample in samples]
    return gradients_of(model, groups, [tensor for group in groups for tensor in group if tensor.requires_grad])


def _deterministic_samples(info: Any, dtype: torch.dtype, requires_grad: bool = False) -> list[_Sample]:
    if "empty" in info.name or getattr(info, "has_nondeterministic_output", False):
        raise Excluded("its result is not deterministic")
    samples = []
    for given in itertools.islice(info.sample_inputs("cpu", dtype, requires_grad), SAMPLES):
        sample = _Sample(info, given)
        try:
            sample.eager()
        except Exception:
            continue
        samples.append(sample)
    if not samples:
        raise Excluded("eager runs no sample")
    if any(map(_is_random, samples)):
        raise Excluded("it is random")
    return samples


def _is_random(sample: _Sample) -> bool:
    """Whether the operator draws random numbers. The database restores the generator, so draws are watched for."""
    code = getattr(sample._operator, "__code__", None)
    if code is not None and "wrapper_set_seed" in code.co_names:
        return True
    before = torch.get_rng_state()
    sample.eager()
    return not torch.get_rng_state().equal(before)


def _exports(sample: _Sample) -> bool:
    try:
        torch.export.export(Function(sample), tuple(sample.fresh()), strict=False).run_decompositions()
    except Exception:
        return False
    return True


def _all_of(samples: list[_Sample]) -> Callable[..., list[Any]]:
    """One function that runs all the samples: compiling them together takes a fifth of the time."""
    return lambda *groups: [sample(*group) for sample, group in zip(samples, groups)]


def _check(samples: list[_Sample], subject: Subject) -> None:
    compiled = subject.compile(_all_of(samples))
    results = compiled(*(sample.fresh() for sample in samples))
    for index, (sample, actual) in enumerate(zip(samples, results)):
        _expect(actual, sample.eager(), f"sample {index}", sample.eager)


def _expect(actual: Any, expected: Any, name: str, eager: Callable[..., Any]) -> None:
    """After a difference, allow for ties, and for eager's own rounding, which a run in float64 shows."""
    try:
        expect(actual, expected, name)
    except Wrong:
        precise = None
        with contextlib.suppress(Exception):
            precise = eager(_widened)
        expect(actual, expected, name, precise, eager)


def _widened(tensor: Tensor) -> Tensor:
    return tensor.double() if tensor.is_floating_point() else tensor
