"""Comparing a whole result with eager's, where it may hold numbers, strings and arrays as well as tensors."""

from __future__ import annotations

from typing import Any, Mapping, Sequence

import numpy
import torch
from torch import Tensor

from hal._torch.eager import tree_flatten
from hal.config.schema import Config
from hal.errors import InputError, VerificationError
from hal.frontend.tensors import agree
from hal.frontend.tree import Flattener, paths
from hal.jobs.partial.copies import Copies, eagerly
from hal.verify.judge import Judge
from hal.verify.samples import Sampler
from hal.verify.tolerance import coarsest
from hal.verify.verdict import Verdict


def verify(actual: Any, copies: Copies, dtypes: set[torch.dtype], config: Config) -> Verdict:
    """Raise unless `actual` agrees with eager, which computes in `dtypes`."""
    (got, found), (want, expected) = _split(actual), _split(copies.expected)
    judge = Judge(
        eager=lambda inputs, precision: list(_split(copies.run(eagerly, precision))[0].values()),
        sampler=Sampler([], [], copies.model),
        expected=list(want.values()),
        output_names=list(want),
        computed=coarsest(dtypes),
        precision=config.precision and getattr(torch, config.precision),
        rtol=config.rtol,
        atol=config.atol,
    )
    try:
        _check_texts(found, expected)
        if not (judge.differ(list(got.values()), judge.expected) and judge.drifts()):
            return judge.verify_results(list(got.values()))
    except VerificationError:
        if not copies.draws and same(copies.run(eagerly), copies.expected):
            raise
    return Verdict(reason="the model is random, or keeps state outside itself, so only its parts were compared")


def _check_texts(found: Mapping[str, str], expected: Mapping[str, str]) -> None:
    for name in {**found, **expected}:
        if found.get(name) != expected.get(name):
            raise VerificationError(
                f"{name} is {found.get(name, 'absent'):.100}, but eager gives {expected.get(name, 'none'):.100}",
                help="try another route or backend",
            )


def same(first: Any, second: Any) -> bool:
    """Whether two eager runs gave the same result."""
    (tensors, texts), (other_tensors, other_texts) = _split(first), _split(second)
    return texts == other_texts and agree(list(tensors.values()), list(other_tensors.values()))


def leaves(value: Any, name: str) -> list[tuple[str, Any]]:
    """All that is in a value's containers and plain objects, by name."""
    flattener = Flattener()
    try:
        nodes = list(paths(flattener.visit(value), name))
    except InputError:
        return [(f"{name}[{index}]", leaf) for index, leaf in enumerate(tree_flatten(value)[0])]
    tensors = iter(flattener.tensors)
    return [
        (path, next(tensors) if node.kind == "tensor" else node.children[0].value if node.children else node.detail)
        for path, node in nodes
    ]


def _split(result: Any) -> tuple[dict[str, Tensor], dict[str, str]]:
    """What is compared as numbers, which rounding and ties may change; and the text of what must be equal."""
    tensors, texts = {}, {}
    for name, value in leaves(result, "output"):
        dense = _as_tensors(value)
        tensors.update({name + f"[{index}]" * (len(dense) > 1): tensor for index, tensor in enumerate(dense)})
        exact = not dense and (value is None or isinstance(value, (int, str, bytes)))
        texts[name] = repr(value) if exact else f"a {type(value).__name__}" + f" of {len(dense)}" * (len(dense) > 1)
    return tensors, texts


def _as_tensors(value: Any) -> Sequence[Tensor]:
    if isinstance(value, int) and abs(value) < 2**63:
        return [torch.tensor(value)]
    if isinstance(value, (float, complex, numpy.ndarray, numpy.generic)):
        array = numpy.array(value)
        return [torch.from_numpy(array)] if array.dtype.kind in "biufc" else []
    if not isinstance(value, Tensor) or value.is_meta:
        return []
    if value.is_nested:
        return value.detach().unbind()
    return [value.dequantize() if value.is_quantized else value.detach().to_dense()]
