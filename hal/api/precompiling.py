"""Compiling size buckets before the calls that need them."""

from __future__ import annotations

import functools
import logging
import math
from typing import Callable, Mapping, Sequence

from hal.compiler.sizes.policies import tensors_named
from hal.config.specs import MAX_ELEMENTS
from hal.dispatch.dispatcher import Dispatcher
from hal.dispatch.variants import Variants
from hal.errors import ConfigError, InputError, suggest
from hal.frontend.calls import Call
from hal.frontend.saved import SavedModel
from hal.frontend.tensors import resized, spec_of
from hal.sizes.plan import SizePlan, describe_sizes, shapes_of
from hal.stages import task
from hal.store.encoding import decode_call

log = logging.getLogger("hal")

Largest = Mapping[str, Sequence[int]]
MAX_BUCKETS = 1024


def precompile(program: Dispatcher, up_to: Largest, progress: Callable[[int, int], object] | None) -> None:
    """Compile each size in turn. The lock is free in between, so a call of a new size need not wait for them all."""
    if not isinstance(up_to, Mapping) or not (progress is None or callable(progress)):
        message = "precompile takes shapes by name, and for progress a function"
        raise InputError(message, help='write, say, precompile({"input_ids": (32, 256)}, progress=print)')
    makers = program.change(functools.partial(_examples, up_to))
    for done, make in enumerate(makers):
        with task("size", done, len(makers)):
            program.change(lambda variants, make=make: variants.provide_example(make()))  # type: ignore[misc]
        log.info("compiled ahead: %d of %d", done + 1, len(makers))
        if progress is not None:
            progress(done + 1, len(makers))


def _examples(up_to: Largest, variants: Variants) -> list[Callable[[], Call]]:
    """For each program, a function that makes its example. Large examples must not all be in memory at once."""
    config, model = variants.selection.config, variants.table.source.model
    artifact = model.artifact if isinstance(model, SavedModel) else None
    for saved in artifact.plans if artifact else ():  # Where native code does not fit, they are not in the table yet.
        if saved.plan and saved.plan.symbolic and not saved.plan.example.spec.entry:
            variants.provide_example(saved.plan.example)
    if artifact is None:
        variants.latest()
    plans = [plan for plan in variants.table.plans if plan.mode != "static" and not plan.example.spec.entry]
    if not plans:
        if up_to and not config.buckets:
            help = "call it at each size" if config.dynamic else "compile it with dynamic=True"
            raise ConfigError("the model has no size buckets to compile", code="dynamic", help=help)
        records = [saved.record for saved in artifact.variants.values()] if artifact else []
        calls = [decode_call(record, artifact.manifest.model.state).copied() for record in records if artifact]
        calls = calls or variants.bucket_calls()
        variants.make_room(len(calls))
        return [call.copied for call in calls]
    for name in up_to:
        if not any(tensors_named(plan.example, name) for plan in plans):
            names = dict.fromkeys(each for plan in plans for each in plan.example.spec.tensor_names())
            raise InputError(f"the compiled model has no input {name!r}", help=suggest(name, names))
    makers: dict[object, Callable[[], Call]] = {}
    fitting = [(plan, largest) for plan in plans if (largest := _largest(plan, up_to))]
    if not fitting:
        notes = [f"{name}: {text}" for name, text in describe_sizes(plans[0]).items()]
        raise InputError(f"the model does not take the shapes {dict(up_to)}", notes=notes, help="give shapes in range")
    for plan, largest in fitting:
        for shapes in plan.shapes_up_to(largest):
            size = shapes_of(plan.example) if plan.mode == "symbolic" else shapes
            makers.setdefault(plan.bucket(*shapes), functools.partial(_resized, plan.example, size))
            if len(makers) > MAX_BUCKETS:
                help = "name fewer dimensions in dynamic, or give buckets"
                raise ConfigError(f"that is past the limit of {MAX_BUCKETS} programs", code="dynamic", help=help)
    variants.make_room(len(makers))
    return list(makers.values())


def _largest(plan: SizePlan, up_to: Largest) -> dict[str, int] | None:
    """Each symbol's value: as given, or its largest bucket, or else the example's. None if the graph refuses them."""
    assert plan.symbolic is not None
    domain = plan.symbolic.domain
    values = {**domain.values(shapes_of(plan.example)), **{name: sizes[-1] for name, sizes in plan.buckets.items()}}
    given = [(index, shape) for name, shape in up_to.items() for index in tensors_named(plan.example, name)]
    for index, shape in given:
        valid = isinstance(shape, Sequence) and all(type(size) is int and size > 0 for size in shape)
        if not valid or len(shape) != len(domain.shapes[index]):
            name, example = plan.example.spec.tensor_names()[index], plan.example.tensors[index]
            message = f"{shape!r:.100} is not a shape for {name}, which is like {spec_of(example)}"
            raise InputError(message, help="give its largest size in each dimension")
        if math.prod(shape) > MAX_ELEMENTS:
            raise InputError(f"{shape} is past the limit of {MAX_ELEMENTS:,} elements", help="give a smaller shape")
        values.update({symbol: size for symbol, size in zip(domain.shapes[index], shape) if symbol in values})
    shapes = domain.at(values)
    return values if domain.admits(shapes) and all(shapes[i] == tuple(shape) for i, shape in given) else None


def _resized(example: Call, shapes: Sequence[Sequence[int]]) -> Call:
    return example.with_tensors(list(map(resized, example.tensors, shapes)))
