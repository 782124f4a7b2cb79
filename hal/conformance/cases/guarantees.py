"""What a caller may rely on, whatever the backend."""

from __future__ import annotations

import copy
import gc
from collections import OrderedDict
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from typing import Any, Callable, NamedTuple

import torch
from torch import Tensor, nn

from hal.conformance.case import Case, Subject, Wrong, expect, require
from hal.errors import InputError

CASES: list[Case] = []


def _case(basic: bool) -> Callable[[Callable[[Subject], None]], None]:
    """Add the decorated function as a case."""
    return lambda run: CASES.append(Case(f"call/{run.__name__}", run, basic))


def _mlp() -> nn.Module:
    return nn.Sequential(nn.Linear(4, 8), nn.ReLU(), nn.Linear(8, 3)).eval()


@_case(basic=True)
def leaves_the_caller_alone(subject: Subject) -> None:
    model, x = _mlp(), torch.randn(2, 4)
    before = copy.deepcopy((model.state_dict(), x, torch.get_rng_state()))
    subject.compile(model, x)(x)
    expect((model.state_dict(), x, torch.get_rng_state()), before, "the caller's state")


@_case(basic=True)
def strided_inputs(subject: Subject) -> None:
    def function(x: Tensor) -> Tensor:
        return x * torch.arange(4.0) + x.sum(1, keepdim=True)

    compiled, x = subject.compile(function, torch.randn(2, 4, 4, 4)), torch.randn(2, 4, 4, 4)
    views = [x.transpose(1, 3), x.contiguous(memory_format=torch.channels_last), x[:1].expand(2, 4, 4, 4)]
    views += [
        torch.randn(2, 4, 4, 9)[..., 1::2],
        torch.randn(129)[1:].view(2, 4, 4, 4),
        x.clone().requires_grad_(),
    ]
    for view in views:
        expect(compiled(view), function(view))


@_case(basic=True)
def repeated_input(subject: Subject) -> None:
    x, y = torch.randn(2, 3), torch.randn(2, 3)
    subject.agrees(lambda a, b: torch.cat([a, b], -2), (x, x), (x, y), (y, y))


@_case(basic=True)
def keywords_none_and_scalars(subject: Subject) -> None:
    class Model(nn.Module):
        def forward(self, a: Tensor, b: Tensor, bias: Tensor | None = None, scale: float = 1.0) -> Tensor:
            return (a - b) * scale if bias is None else a + bias

    model, a, b = Model(), torch.randn(2, 3), torch.randn(2, 3)
    compiled = subject.compile(model, {"a": a, "b": b})
    expect([compiled(b=b, a=a), compiled(a, b, None), compiled(b, b=a)], [a - b, a - b, b - a])
    require(compiled.report.compilations == 1, "the same signature was compiled again")
    expect(
        [compiled(a, b, scale=2.0), compiled(a, b, scale=3.0), compiled(a, b, b)],
        [(a - b) * 2, (a - b) * 3, a + b],
    )


class _Pair(NamedTuple):
    first: Tensor
    second: Any


@dataclass
class _Record:
    scores: Tensor
    label: str


@_case(basic=True)
def nested_results(subject: Subject) -> None:
    def function(batch: dict[str, Any]) -> Any:
        x, (y,) = batch["x"], batch["rest"]
        total = x + y
        return OrderedDict(pair=_Pair(total, None), same=[total, x - y, x], record=_Record(x * y, "cat"), count=3)

    subject.agrees(function, *[({"x": torch.randn(2, 3), "rest": [torch.randn(2, 3)]},) for _ in range(2)])


@_case(basic=True)
def results_are_kept(subject: Subject) -> None:
    model, x = _mlp(), torch.randn(2, 4)
    compiled = subject.compile(model, x)
    first = compiled(x)
    compiled(x + 1).zero_()
    compiled.close()
    gc.collect()
    expect(first, model(x))


@_case(basic=True)
def writing_to_a_result_changes_nothing_else(subject: Subject) -> None:
    layer, x = nn.Linear(3, 3), torch.randn(2, 3)

    class Model(nn.Module):
        def __init__(self) -> None:
            super().__init__()
            self.layer = layer

        def forward(self, x: Tensor) -> tuple[Tensor, ...]:
            return x.clone(), x * 1, self.layer.weight.clone(), torch.arange(3.0), x + 1, x + 1

    compiled, expected = subject.compile(Model().eval(), x), Model()(x)
    for index in range(len(expected)):
        results = compiled(x)
        results[index].zero_()
        expect(results[:index] + results[index + 1 :], expected[:index] + expected[index + 1 :])


@_case(basic=True)
def new_shapes(subject: Subject) -> None:
    subject.agrees(_mlp(), (torch.randn(2, 4),), (torch.randn(5, 4),), (torch.randn(2, 4),))
    try:
        subject.compile(_mlp(), torch.randn(2, 4), recompile=False)(torch.randn(3, 4))
    except InputError:
        return
    raise Wrong("recompile=False accepted a new shape")


@_case(basic=True)
def new_weights(subject: Subject) -> None:
    model: Any = _mlp()
    x = torch.randn(2, 4)
    compiled = subject.compile(model, x)
    compiled.load_state_dict(_mlp().state_dict())
    expect(compiled(x), model(x), "the result after load_state_dict")
    with torch.no_grad():
        model[0].weight.mul_(2)
    expect(compiled(x), model(x), "the result after an in-place change")
    model[2].bias = nn.Parameter(torch.randn(3))
    expect(compiled(x), model(x), "the result with a new parameter")
    model[0].bias.data.add_(1)
    compiled.refresh()
    expect(compiled(x), model(x), "the result after refresh")
    model[1] = nn.Tanh()
    expect(compiled(x), model(x), "the result with a new module")


@_case(basic=True)
def threads(subject: Subject) -> None:
    model, inputs = _mlp(), [torch.randn(2, 4) for _ in range(64)]
    compiled = subject.compile(model)
    with ThreadPoolExecutor(8) as pool:
        results = list(pool.map(compiled, inputs))
    expect(results, [model(x) for x in inputs])
    require(compiled.report.compilations == 1, "concurrent first calls compiled more than once")


class _Stateful(nn.Module):
    cache: Tensor
    offset: Tensor

    def __init__(self, step: Callable[[Any, Tensor], Tensor]) -> None:
        super().__init__()
        self.register_buffer("cache", torch.zeros(4, 3))
        self.register_buffer("offset", torch.randn(3), persistent=False)
        self.step = step
        self.eval()

    def forward(self, x: Tensor, *more: Tensor) -> Tensor:
        return self.step(self, x, *more)


@_case(basic=True)
def non_persistent_buffer(subject: Subject) -> None:
    subject.agrees(_Stateful(lambda self, x: x + self.offset), (torch.randn(2, 3),))


@_case(basic=False)
def buffer_written_at_positions(subject: Subject) -> None:
    def step(self: _Stateful, x: Tensor, *places: Tensor) -> Tensor:
        self.cache[places[0]] = x
        return self.cache.sum(0)

    subject.agrees(_Stateful(step), *[(torch.randn(1, 3), torch.tensor([place])) for place in (0, 2, -1)])


@_case(basic=False)
def buffer_reassigned(subject: Subject) -> None:
    def step(self: _Stateful, x: Tensor) -> Tensor:
        self.cache = torch.cat([self.cache[-4:], x])
        self.offset += 1
        return self.cache.sum(0) + self.offset

    subject.agrees(_Stateful(step), *[(torch.randn(1, 3),) for _ in range(3)])


@_case(basic=False)
def buffer_written_through_data(subject: Subject) -> None:
    def step(self: _Stateful, x: Tensor) -> Tensor:
        self.cache.data[0].add_(x)
        self.offset.data = self.offset + x
        return self.cache.sum(0) + self.offset

    subject.agrees(_Stateful(step), *[(torch.randn(3),) for _ in range(3)])


@_case(basic=False)
def hook_that_refers_to_the_model(subject: Subject) -> None:
    seen: dict[str, Tensor] = {}
    model: Any = _Stateful(lambda self, x: self.layer(x) + self.seen["features"] * scale)
    scale, model.seen, model.layer = torch.ones(3), seen, nn.Linear(3, 3)
    model.layer.register_forward_hook(lambda module, inputs, output: seen.update(features=output + model.offset))
    x, y = torch.randn(2, 3), torch.randn(2, 3)
    compiled = subject.compile(model, x)
    require(not seen, "compiling ran a hook on the caller's model")
    expect(compiled(y), model(y))
    scale.mul_(3)
    expect(compiled(x), model(x))


@_case(basic=False)
def mutated_input(subject: Subject) -> None:
    def function(a: Tensor, b: Tensor) -> Tensor:
        a[0].mul_(2)
        return a + b

    x, y = torch.randn(2, 3), torch.randn(2, 3)
    subject.agrees(function, (x, y), (x, x), (y.t().contiguous().t(), x))


@_case(basic=False)
def mutated_container(subject: Subject) -> None:
    def function(x: Tensor, record: _Record, seen: list[Tensor]) -> Any:
        record.scores = record.scores + x
        seen.append(x * 2)
        return record

    subject.agrees(function, (torch.randn(2), _Record(torch.randn(2), "cat"), []))
