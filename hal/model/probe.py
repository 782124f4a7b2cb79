"""One eager run, to learn what a call returns and what it changes."""

from __future__ import annotations

from dataclasses import dataclass, replace
from typing import Any, Sequence

import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from hal.errors import HalError, HalWarning, IndexRangeError, InputError, summarize
from hal.model.calls import Form, spec_of
from hal.model.changes import attributes
from hal.model.flat import FlatModule, Outcome, Structure, invoke, python_state_error
from hal.model.frames import source_of
from hal.model.isolation import random_state, reseed, same_random_state, with_mode
from hal.model.shadow import on_scratch, slots

_RETRIES = 3


@dataclass
class Probe:
    """What an eager run showed."""

    outcome: Outcome
    results: list[Tensor]
    reference: FlatModule
    """The eager model, as it stands after that run."""
    written: list[str]
    """Tensors of the model that forward changed, and that the form does not yet pass as state."""
    reassigned: list[str]
    """Those of them that it replaced, rather than wrote to."""
    random: bool
    warnings: list[HalWarning]


class _StorageUse(TorchFunctionMode):
    """Notices code that addresses a tensor's storage, and so sees more of an input than its values."""

    seen = False

    def __torch_function__(self, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        self.seen = self.seen or "as_strided" in getattr(function, "__name__", "")
        return function(*args, **(kwargs or {}))


def probe(model: nn.Module, form: Form, inputs: Sequence[Tensor]) -> Probe:
    """Run a copy of the model on copies of the inputs. If eager rejects them, that is an `InputError`."""
    try:
        return with_mode(
            _StorageUse(), lambda mode: on_scratch(model, lambda copy: _observe(model, copy, form, inputs, mode))
        )
    except HalError:
        raise
    except Exception as error:
        given = ", ".join(f"{name}={spec_of(tensor)}" for name, tensor in zip(form.tensor_names(), inputs))
        place = source_of(error)
        raise (IndexRangeError if isinstance(error, IndexError) else InputError)(
            f"the model itself, in eager PyTorch, fails on these inputs: {summarize(error)}",
            notes=[f"inputs: {given or 'no tensors'}", *([f"at {place}"] if place else [])],
            help="give inputs of the shapes, dtypes and ranges that the model takes",
        ) from error


def differs_in_training(model: nn.Module, form: Form, inputs: Sequence[Tensor], evaluated: Probe) -> bool:
    """Whether the model, in the mode that the caller left it in, does something other than in eval mode."""
    try:
        trained = probe(model, form, inputs)
    except HalError:
        return True
    if trained.written or trained.random != evaluated.random:
        return True
    return not trained.random and not _agree(trained.results, evaluated.results)


def _observe(model: nn.Module, scratch: nn.Module, form: Form, inputs: Sequence[Tensor], mode: Any) -> Probe:
    tensors = [tensor.clone() for tensor in inputs]
    marks = [_mark(tensor) for tensor in tensors]
    weights = {name: (slot, slot.tensor, _mark(slot.tensor)) for name, slot in slots(scratch).items()}
    python_state = attributes(scratch)
    with same_random_state(), mode:
        generators = random_state()
        structure, leaves = invoke(scratch, form, tensors)
        drew = random_state() != generators

    originals = slots(model)
    written = [
        name
        for name, (slot, tensor, mark) in weights.items()
        if slot.tensor is not tensor or _was_written(tensor, mark, originals[name].tensor)
    ]
    mutated = [i for i, tensor in enumerate(tensors) if _was_written(tensor, marks[i], inputs[i])]
    outcome, results = _outcome(structure, leaves, form, tensors, mutated)
    outcome = replace(outcome, reads_storage=getattr(mode, "seen", False))
    reassigned = [name for name, (slot, tensor, _) in weights.items() if slot.tensor is not tensor]
    observed = Probe(outcome, results, FlatModule(scratch, form, outcome, None), written, reassigned, drew, [])
    if drew:
        _check_randomness(observed, inputs)
    if not written:
        new_tensors = sorted(slots(scratch).keys() - weights.keys())
        _check_python_state(observed, inputs, python_state, new_tensors)
    return observed


def _outcome(
    structure: Structure, leaves: list[Tensor], form: Form, tensors: list[Tensor], mutated: list[int]
) -> tuple[Outcome, list[Tensor]]:
    places = {id(tensor): index for index, tensor in enumerate(tensors)}
    picked = []
    for index, leaf in enumerate(leaves):
        if id(leaf) not in places:
            places[id(leaf)] = len(places)
            picked.append(index)
    results = [leaves[index] for index in picked] + [tensors[index] for index in mutated]
    leaf_names, input_names = structure.tensor_names(form), form.tensor_names()
    outcome = Outcome(
        structure,
        tuple(picked),
        tuple(mutated),
        sources=tuple(places[id(leaf)] for leaf in leaves),
        names=(*(leaf_names[i] for i in picked), *(f"{input_names[i]} after the call" for i in mutated)),
        dtypes=tuple(result.dtype for result in results),
        devices=tuple(result.device for result in results),
    )
    return outcome, results


def _check_randomness(observed: Probe, inputs: Sequence[Tensor]) -> None:
    """Drawing numbers need not make a model random: layer drop draws them in eval mode too."""
    first = [result.clone() for result in observed.results]

    def differs(seed: int, in_torch: bool) -> bool:
        with same_random_state():
            reseed(seed, in_torch)
            try:
                return not _agree(first, observed.reference(*inputs))
            except Exception:
                return True

    observed.random = any(differs(seed, in_torch=True) for seed in range(_RETRIES))
    if observed.random and not observed.written and any(differs(seed, in_torch=False) for seed in range(_RETRIES)):
        message = "forward depends on Python's or NumPy's random numbers, which a compiler fixes at their first values"
        observed.warnings.append(HalWarning(message, code="python-state", help="draw them with torch.rand"))


def _check_python_state(
    observed: Probe, inputs: Sequence[Tensor], before: dict[str, object], new_tensors: list[str]
) -> None:
    """Attributes that forward sets are harmless as caches, but not if the next call then differs."""
    scratch = observed.reference.model
    after = attributes(scratch)
    changed = sorted({name for name in after if after[name] != before.get(name)}.union(new_tensors))
    if not changed:
        return
    if any(isinstance(_resolve(scratch, name), torch.Generator) for name in changed):
        observed.random = True
        return
    first = [result.clone() for result in observed.results]
    try:
        with same_random_state():
            second = observed.reference(*inputs)
    except Exception as error:
        raise python_state_error(changed) from error
    if not _agree(first, second):
        raise python_state_error(changed)
    restless = [name for name, value in attributes(scratch).items() if value != after.get(name)]
    for name in restless:
        if _counter_matters(observed, inputs, first, name):
            raise python_state_error([name])
    if restless or new_tensors:
        message = f"forward sets attributes that the compiled model leaves alone: {', '.join(restless or changed):.300}"
        observed.warnings.append(HalWarning(message, code="python-state", help="return what you need to see"))


def _counter_matters(observed: Probe, inputs: Sequence[Tensor], first: list[Tensor], name: str) -> bool:
    """A count may show only after many calls, as in a warm-up; so try it far ahead."""
    parent, _, key = name.rpartition(".")
    state = vars(observed.reference.model.get_submodule(parent))
    count = state[key]
    if type(count) not in (int, float):
        return False
    try:
        state[key] = count + 10**9
        with same_random_state():
            return not _agree(first, observed.reference(*inputs))
    except Exception:
        return True
    finally:
        state[key] = count


def _resolve(model: nn.Module, name: str) -> object:
    parent, _, key = name.rpartition(".")
    return getattr(model.get_submodule(parent), key, None)


def _mark(tensor: Tensor) -> tuple[int, int]:
    return 0 if tensor.is_inference() else tensor._version, _address(tensor)


def _address(tensor: Tensor) -> int:
    return tensor.data_ptr() if tensor.layout == torch.strided else 0


def _was_written(tensor: Tensor, mark: tuple[int, int], original: Tensor) -> bool:
    if _mark(tensor) != mark:
        return True
    # Batch norm, and writes through .data, leave the version counter alone.
    copied = _address(tensor) != _address(original) and not tensor.is_quantized
    return copied and not _agree([tensor], [original], tolerance=0.0)


def _agree(first: Sequence[Tensor], second: Sequence[Tensor], tolerance: float = 1e-6) -> bool:
    def same(a: Tensor, b: Tensor) -> bool:
        if a.shape != b.shape or a.dtype != b.dtype:
            return False
        a, b = a.to_dense(), b.to_dense()
        if torch.equal(a, b):
            return True
        return (a.is_floating_point() or a.is_complex()) and torch.allclose(a, b, tolerance, 0.0, equal_nan=True)

    return len(first) == len(second) and all(map(same, first, second))
