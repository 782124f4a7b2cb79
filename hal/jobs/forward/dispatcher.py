"""The job for a model's forward, and the call path of a model that is compiled for inference."""

from __future__ import annotations

from contextlib import nullcontext
from typing import Any, Callable, Mapping, NamedTuple, Sequence, TypeVar

import torch
from torch import Tensor

from hal._torch.eager import any_autocast
from hal.compiler.example_trials import example_trials
from hal.compiler.job import Job, define_job
from hal.compiler.selection import Selection
from hal.compiler.sizes.policies import padded_plan
from hal.dispatch.dispatcher import Dispatcher
from hal.dispatch.variants import Variants
from hal.frontend.calls import Call
from hal.frontend.context import without_autocast
from hal.frontend.source import Source
from hal.frontend.tensors import is_plain, plain, same_bits, type_of
from hal.jobs.forward.lost_gradients import (
    gradient_sources,
    no_gradient_error,
    results_with_gradients,
    without_backward,
)
from hal.runtime import forks
from hal.runtime.buffer import Buffer
from hal.runtime.table import Table
from hal.runtime.variant import Retired, Variant

T = TypeVar("T")


def forward_job(call: Call) -> Job:
    """The model's own call, padded as the config says. Any state that it changes is donated."""
    return Job(example_trials, sizes=padded_plan)


define_job(None, forward_job)


class _FastPath(NamedTuple):
    """A variant that has run for a call of plain tensors, and needed nothing done before or after."""

    variant: Variant
    order: Sequence[int] | None
    """The arguments' positions in forward's order; None if they are given in that order."""
    call: Call | None
    """None if the result is one tensor."""


class ForwardDispatcher(Dispatcher):
    """Calls take no lock, unless the model has state or the backend is not thread-safe."""

    def __init__(self, selection: Selection, source: Source) -> None:
        super().__init__(selection, source)
        self._state = DeviceState()

    def call(self, args: Sequence[Any], kwargs: Mapping[str, Any]) -> Any:
        """A call of plain tensors like an earlier one goes straight to its variant. Any other takes the full path."""
        table = self.variants.table
        values = [*args, *kwargs.values()] if kwargs else args
        try:
            fast_path = table.memo.get((any_autocast(), torch.get_default_dtype(), *kwargs, *map(type_of, values)))
        except (AttributeError, RuntimeError, TypeError):  # Not all the arguments are tensors.
            fast_path = None
        if fast_path is None:
            return super().call(args, kwargs)
        variant, order, call = fast_path
        if len(values) == 1:
            are_plain = is_plain(values[0])
        else:
            are_plain = len({*map(id, values)}) == len(values) and all(map(is_plain, values))
        if (
            forks.inherited
            or (self.model.training and torch.is_grad_enabled())
            or not (are_plain and table.guards.hold())
        ):
            return super().call(args, kwargs)
        if order is not None:
            values = [values[index] for index in order]
        variant.last_used = next(self.variants.clock)
        try:
            results = variant.lease([*values])
        except Retired:
            return super().call(args, kwargs)
        except (Exception, SystemExit) as error:
            raise variant.failure(error)  # noqa: B904 - it has its cause
        if call is None:
            return results[0]
        return variant.results.unflatten(call._replace(tensors=[*values]), results, {})

    def change(self, action: Callable[[Variants], T]) -> T:
        """The state's buffers go first: they would keep open a variant whose device the next one may need."""

        def without_state(variants: Variants) -> T:
            self._state.clear()
            return action(variants)

        return super().change(without_state)

    def _release(self) -> None:
        self._state.clear()
        super()._release()

    def _run(self, table: Table, args: Sequence[Any], kwargs: Mapping[str, Any]) -> Any:
        source, given = table.source, self._bind(table, args, kwargs)
        call, variant = self._find(table, given)
        spec = variant.results
        sources = gradient_sources(self.model, [*call.tensors, *table.guards.gradient_leaves])
        with_gradients = self._results_with_gradients(table, call, variant) if sources else []
        inputs = list(map(plain, call.tensors))
        devices = spec.devices if source.live else call.result_devices(spec.devices)
        if devices is not spec.devices and variant.report.device == "cpu":
            inputs = [tensor.cpu() for tensor in inputs]
        with without_autocast() if any_autocast() else nullcontext():
            if not spec.carried:
                results: Sequence[Tensor] = variant.run(inputs)
            else:  # An entry's job has buffers of its own, which a plain call, as for timing, does not keep.
                results = variant.run_example(inputs) if call.spec.entry else self._state.run(variant, inputs)

        is_simple = call is given and len(call.tensors) == len(args) + len(kwargs) and not self._takes_turns(table)
        if (
            is_simple
            and _suits_fast_path(table, variant, call)
            and tuple(result.device for result in results) == devices
        ):
            _remember_fast_path(table, variant, args, kwargs)

        results = [result.to(device) for result, device in zip(results, devices)]
        if with_gradients:
            results = without_backward(results, with_gradients, sources)
        return spec.unflatten(call, results, source.state, self.model)

    def _results_with_gradients(self, table: Table, call: Call, variant: Variant) -> list[int]:
        """The results that require a gradient in eager. With `fallback` it raises, so that PyTorch takes the call."""
        key = variant.key, *(tensor.requires_grad for tensor in (*call.tensors, *self.model.parameters()))
        places: list[int] | None = table.memo.get(key)
        if places is None:
            table.remember(key, places := results_with_gradients(table.source, call, variant.results))
        if places and self.selection.config.fallback and table.source.live:
            raise no_gradient_error("the call needs gradients, and the model was compiled for inference")
        return places


class DeviceState:
    """Keeps the tensors that forward changes on the device between calls. Calls that use it take turns.

    The caller can see the model's own tensors, and may write to them in ways that leave no mark. So each is written
    back after every call, and its buffer is used again only if the tensor still holds exactly that value.
    """

    def __init__(self) -> None:
        self._kept: dict[int, tuple[Buffer, Tensor]] = {}
        """By flat input: its buffer, and the value that was written back."""

    def run(self, variant: Variant, inputs: Sequence[Tensor]) -> list[Tensor]:
        """Flat tensors to flat tensors."""
        kept, self._kept, spec = self._kept, {}, variant.results  # A call that fails keeps nothing.
        arguments: list[Any] = list(inputs)
        for index, _ in spec.carried:
            buffer, value = kept.pop(index, (None, None))
            is_current = value is not None and same_bits(value, inputs[index])
            arguments[index] = buffer if is_current else Buffer(inputs[index])
        results, kept = variant.run(arguments), {}
        for index, place in spec.carried:
            buffer, results[place] = arguments[index], arguments[index].read()
            if buffer.handle is not results[place]:  # Otherwise the backend has no handles, and nothing is to be kept.
                is_returned = spec.sources.count(len(inputs) + place) > 1
                kept[index] = buffer, results[place].to(inputs[index].device, copy=is_returned).contiguous()
        self._kept = kept
        return results

    def clear(self) -> None:
        """Free the buffers."""
        self._kept = {}


def _remember_fast_path(table: Table, variant: Variant, args: Sequence[Any], kwargs: Mapping[str, Any]) -> None:
    order, spec = table.source.binder.binding(args, kwargs).order, variant.results
    call = None if spec.result.kind == "tensor" and len(spec.picked) == 1 else variant.call
    key = any_autocast(), torch.get_default_dtype(), *kwargs, *map(type_of, [*args, *kwargs.values()])
    table.remember(key, _FastPath(variant, None if list(order) == sorted(order) else order, call))


def _suits_fast_path(table: Table, variant: Variant, call: Call) -> bool:
    """Whether the call is only flat, contiguous tensors, and has no side effects."""
    spec, source, results = call.spec, table.source, variant.results
    is_flat = len(call.tensors) == len(spec.arguments) and all(node.kind == "tensor" for node in spec.arguments)
    has_side_effects = source.mutating or results.writes or table.guards.gradient_leaves
    is_unusual = (
        results.reads_storage or call.lengths or spec.strides or spec.context.autocast or source.binder.encoders
    )
    return is_flat and not (has_side_effects or is_unusual)
