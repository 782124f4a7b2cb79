"""PyTorch's operators that take functions: `cond`, `while_loop`, `scan` and `map`."""

from __future__ import annotations

from typing import Any, Callable, Sequence

import torch
from torch import Tensor

from hal_mhlo.lowering import control
from hal_mhlo.lowering.scalars import as_tensor
from hal_mhlo.lowering.tracing import Tracer, Unsupported

Body = Callable[..., Any]


def lower(op: Any, args: Sequence[Any], kwargs: dict[str, Any], expected: Any) -> Any:
    """`args` hold functions in the place of graphs. `expected` has the results' shapes and dtypes."""
    if op.name() not in _RULES or any(kwargs.values()):
        raise Unsupported
    return _RULES[op.name()](expected, *args)


def _cond(expected: Any, predicate: Any, if_true: Body, if_false: Body, operands: Sequence[Any]) -> list[Tensor]:
    def on_tensors(body: Body) -> Body:
        def run(tensors: list[Tensor]) -> list[Tensor]:
            given = iter(tensors)
            return [*map(as_tensor, body(*(next(given) if isinstance(x, Tensor) else x for x in operands)))]

        return run

    tensors = [operand for operand in operands if isinstance(operand, Tensor)]
    return control.branch(predicate, on_tensors(if_true), on_tensors(if_false), tensors)


def _while_loop(expected: Any, go_on: Body, step: Body, state: Sequence[Any], others: Sequence[Any]) -> list[Tensor]:
    """After a failed check eager would not get here, and the loop might never end."""
    tracer = Tracer.current()
    passed = torch.cat([torch.ones(1, dtype=torch.int32), *map(tracer.value_of, tracer.guards)]).all()
    return control.loop(
        lambda state: as_tensor(go_on(*state, *others)).bool() & passed,
        lambda state: [*map(as_tensor, step(*state, *others))],
        [*map(as_tensor, state)],
    )


def _scan(expected: Any, step: Body, state: Sequence[Any], sequences: Sequence[Any], others: Sequence[Any]) -> Any:
    def advance(state: list[Tensor], items: list[Tensor]) -> tuple[Sequence[Tensor], Sequence[Tensor]]:
        results = step(*state, *items, *others)
        return results[: len(state)], results[len(state) :]

    stacks = [torch.zeros((), dtype=like.dtype).expand(like.shape) for like in expected[len(state) :]]
    final, stacked = control.scan(advance, state, sequences, stacks)
    return [*final, *stacked]


def _map(expected: Any, function: Body, sequences: Sequence[Any], others: Sequence[Any]) -> Any:
    return _scan(expected, function, [], sequences, others)


_RULES: dict[str, Body] = {"cond": _cond, "while_loop": _while_loop, "scan": _scan, "map_impl": _map}
