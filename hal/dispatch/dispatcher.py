"""A compiled model's call path."""

from __future__ import annotations

from contextlib import contextmanager, nullcontext, suppress
from typing import Any, Callable, Hashable, Iterator, Mapping, NamedTuple, Sequence, TypeVar

import torch
from torch import Tensor

from hal._torch.eager import any_autocast
from hal.compiler.selection import Selection
from hal.dispatch.variants import Variants
from hal.errors import HalError, closed_error
from hal.frontend.calls import Call
from hal.frontend.context import without_autocast
from hal.frontend.locking import compile_lock_for
from hal.frontend.source import Source
from hal.frontend.tensors import is_plain, plain, type_of
from hal.jobs.forward.lost_gradients import gradient_sources, no_gradient_error
from hal.jobs.forward.no_backward import results_with_gradients, without_backward
from hal.report import Report
from hal.runtime import forks
from hal.runtime.state import CarriedState
from hal.runtime.table import Table
from hal.runtime.variant import Retired, Variant
from hal.sizes.by_value import Padding
from hal.stages import interruptible

T = TypeVar("T")
Keywords = Callable[[], Mapping[str, Any]]
"""Makes a call's arguments."""

_MAX_DIRECT = 1024


class _NotReady(Exception):
    """The table has no variant for the call."""


class _Direct(NamedTuple):
    """A variant that has run for a call of plain tensors, and needed nothing done before or after."""

    variant: Variant
    order: Sequence[int] | None
    call: Call | None
    """None if the result is one tensor."""


class Dispatcher:
    """A call takes no lock, unless calls must take turns: for state, training, or a backend that asks for it."""

    def __init__(self, selection: Selection, source: Source) -> None:
        self.model = source.model
        self.selection = selection
        self.variants = Variants(selection, source)
        self._backend = selection.plugin.backend
        self._state = CarriedState()
        self.helpers: dict[Hashable, Variant | None] = {}
        """Programs of hal's own that work on the same handles."""

    def call(self, args: Sequence[Any], kwargs: Mapping[str, Any]) -> Any:
        """Run the variant for these arguments. This is the usual call, and `_call_in_full` takes any call."""
        table = self.variants.table
        values = [*args, *kwargs.values()] if kwargs else args
        try:
            key: Any = (any_autocast(), torch.get_default_dtype(), *kwargs, *map(type_of, values))
            direct = table.direct.get(key)
        except (AttributeError, RuntimeError, TypeError):  # Not all are tensors.
            key = direct = None
        if direct is None:
            return self._call_in_full(args, kwargs, key)
        variant, order, call = direct
        if len(values) == 1:
            are_plain = is_plain(values[0])
        else:
            are_plain = len({*map(id, values)}) == len(values) and all(map(is_plain, values))
        if (
            forks.inherited
            or (self.model.training and torch.is_grad_enabled())
            or not (are_plain and table.guards.hold())
        ):
            return self._call_in_full(args, kwargs, None)
        if order is not None:
            values = [values[index] for index in order]
        variant.last_used = next(self.variants.clock)
        try:
            results = variant.lease([*values])
        except Retired:
            return self._call_in_full(args, kwargs, None)
        except (Exception, SystemExit) as error:
            raise variant.failure(error)  # noqa: B904 - it has its cause
        if call is None:
            return results[0]
        return variant.results.unflatten(call._replace(tensors=[*values]), results, {})

    def _call_in_full(self, args: Sequence[Any], kwargs: Mapping[str, Any], key: Any) -> Any:
        forks.refuse_after_fork(self._backend)
        prepared = None
        while True:
            in_turn = self._takes_turns(self.variants.table)
            with self.variants.lock if in_turn else nullcontext(), suppress(_NotReady, Retired):
                table = self.variants.table
                # A table that was prepared for this very call is not checked, since a model may change without end.
                if self._takes_turns(table) == in_turn and (table is prepared or table.guards.hold()):
                    return self._run(table, args, kwargs, None if in_turn else key)
            prepared = self.prepare(args, kwargs)

    def prepare(self, args: Sequence[Any], kwargs: Mapping[str, Any], upcoming: Keywords | None = None) -> Table:
        """A table that is current, and has a variant for these arguments. The `upcoming` ones will need one next."""

        def provide(variants: Variants) -> Table:
            variants.update()
            call = self._bind(variants.table, args, kwargs)
            variants.provide(call, self._bind(variants.table, (), upcoming()) if upcoming else None)
            return variants.table

        return self.change(provide)

    def current(self) -> Table:
        """The table, for the model as it is now."""
        forks.refuse_after_fork(self._backend)
        if self.variants.closed or not self.variants.table.guards.hold():
            self.change(Variants.update)
        return self.variants.table

    def variant(self, key: Hashable, keywords: Keywords, upcoming: Keywords | None = None) -> Variant:
        """The variant for these arguments, remembered under `key`, for a caller that carries the state itself."""
        table = self.current()
        variant: Variant | None = table.direct.get(key)
        if variant is None:
            variant = table.find(self._bind(table, (), kwargs := keywords()))[1]
        while variant is None:
            table = self.prepare((), kwargs, upcoming)
            variant = table.find(self._bind(table, (), kwargs))[1]
        _remember(table, key, variant)
        variant.last_used = next(self.variants.clock)
        return variant

    @contextmanager
    def turn(self) -> Iterator[None]:
        """Surrounds a direct run of a variant: it takes the lock if the backend needs that, and stops autocast."""
        with nullcontext() if self._backend.thread_safe else self.variants.lock, without_autocast():
            yield

    def change(self, action: Callable[[Variants], T]) -> T:
        """Act on the variants, while nothing else does."""
        forks.claim(self._backend)
        try:
            with compile_lock_for(self.model, self.variants.lock), interruptible():
                if self.variants.closed:
                    raise closed_error()
                return action(self.variants)
        except HalError as error:
            self.selection.annotate(error)
            raise

    @property
    def report(self) -> Report:
        """That of the latest compilation."""
        return self.variants.report

    def update(self, **how: bool) -> None:
        """Take in a change to the model. See `Variants.update`."""
        self.change(lambda variants: variants.update(**how))

    def close(self) -> None:
        """Calls that are running go on to their end, and the last of them releases the device."""
        if forks.would_hang(self._backend):  # The device is the parent's to release, and calls here already raise.
            return
        with self.variants.lock if self._takes_turns(self.variants.table) else nullcontext():
            self._state.clear()
            self.helpers.clear()
            self.variants.close()

    def _takes_turns(self, table: Table) -> bool:
        return not self._backend.thread_safe or bool(table.source.state) or table.source.optimizer is not None

    def _bind(self, table: Table, args: Sequence[Any], kwargs: Mapping[str, Any]) -> Call:
        try:
            call, buckets = table.source.binder.bind(args, kwargs), self.selection.config.buckets
            if buckets and self.variants.pads_by_value(table, call):
                return Padding(buckets, table.source.binder).bind(args, kwargs)
            return call
        except HalError as error:
            error.backend, error.stage = self._backend.name, "inputs"
            raise

    def _find(self, table: Table, given: Call) -> tuple[Call, Variant]:
        call, variant = table.find(given)
        if variant is None:
            raise _NotReady
        variant.results.check(call)
        variant.last_used = next(self.variants.clock)
        return call, variant

    def _run(self, table: Table, args: Sequence[Any], kwargs: Mapping[str, Any], key: Any) -> Any:
        """With a `key`, a call that turns out to be direct is remembered under it."""
        source, given = table.source, self._bind(table, args, kwargs)
        call, variant = self._find(table, given)
        spec = variant.results
        sources = [] if source.training else gradient_sources(self.model, [*call.tensors, *table.guards.trainable])
        with_gradients = self._results_with_gradients(table, call, variant) if sources else []
        inputs = list(map(plain, call.tensors))
        devices = spec.devices if source.live else call.result_devices(spec.devices)
        is_moved = devices is not spec.devices and variant.report.device == "cpu"
        inputs = [tensor.cpu() for tensor in inputs] if is_moved else inputs
        with without_autocast() if any_autocast() else nullcontext():
            results = self._execute(source, variant, inputs)
        is_direct = key and call is given and _is_direct(source, variant, call) and not table.guards.trainable
        if is_direct and tuple(result.device for result in results) == devices:
            _remember(table, key, _direct(variant, source.binder.binding(args, kwargs).order))
        results = [result.to(device) for result, device in zip(results, devices)]
        if with_gradients:
            results = without_backward(results, with_gradients, sources)
        return spec.unflatten(call, results, source.state, self.model)

    def _results_with_gradients(self, table: Table, call: Call, variant: Variant) -> list[int]:
        """Raises if there are any and the call can fall back, since PyTorch then gives their gradients."""
        key = variant.key, *(tensor.requires_grad for tensor in (*call.tensors, *self.model.parameters()))
        places: list[int] | None = table.direct.get(key)
        if places is None:
            _remember(table, key, places := results_with_gradients(table.source, call, variant.results))
        if places and self.selection.config.fallback and table.source.live:
            raise no_gradient_error("the call needs gradients, and the model was compiled for inference")
        return places

    def _execute(self, source: Source, variant: Variant, inputs: list[Tensor]) -> list[Tensor]:
        return self._state.run(variant, inputs) if variant.results.carried else variant.run(inputs)


def _remember(table: Table, key: Hashable, value: Any) -> None:
    if len(table.direct) >= _MAX_DIRECT:  # One variant may serve any number of sizes.
        table.direct.clear()
    table.direct[key] = value


def _is_direct(source: Source, variant: Variant, call: Call) -> bool:
    spec = call.spec
    flat = len(call.tensors) == len(spec.arguments) and all(node.kind == "tensor" for node in spec.arguments)
    unusual = source.mutating or variant.results.reads_storage or call.lengths or spec.strides or spec.context.autocast
    return flat and not (unusual or variant.results.writes or source.binder.encoders)


def _direct(variant: Variant, order: Sequence[int]) -> _Direct:
    one_tensor = variant.results.result.kind == "tensor" and len(variant.results.picked) == 1
    return _Direct(variant, None if list(order) == sorted(order) else order, None if one_tensor else variant.call)
