"""Shadows: copies of a model that share its weights' memory, so that hal never has to touch the caller's model."""

from __future__ import annotations

import contextlib
import copy
from collections import OrderedDict
from typing import Any, Callable, NamedTuple, Sequence, TypeVar

import torch
from torch import Tensor, nn

from hal._torch.eager import (
    COMPILED_CALL,
    OperatorMode,
    arguments_of,
    buffers_of,
    children_of,
    parameters_of,
    unsaved_buffers_of,
)
from hal.frontend.closures import deepcopy, redirected
from hal.frontend.modes import trained_by_hand
from hal.frontend.tensors import leaves_of, storage_of

T = TypeVar("T")

ATTRIBUTE_BUFFERS = "_hal_attribute_buffers"
"""An attribute of a shadow's module. It names the buffers that are plain attributes in the caller's model."""


class Slot(NamedTuple):
    """Where a module keeps one tensor: in its parameters, its buffers or its plain attributes."""

    module: nn.Module
    holder: dict[str, Any]
    key: str

    @property
    def tensor(self) -> Any:
        """What the slot holds now."""
        return self.holder.get(self.key)

    @property
    def is_attribute(self) -> bool:
        """Whether the tensor is a plain attribute, and neither a parameter nor a buffer."""
        return self.holder is vars(self.module)


def slots(model: nn.Module, repeats: bool = False) -> dict[str, Slot]:
    """Every tensor that a module holds directly, by dotted name. With `repeats`, under each name of a shared module."""
    found = {}
    for prefix, module in model.named_modules(remove_duplicate=not repeats):
        for holder in (parameters_of(module), buffers_of(module), vars(module)):
            for key, value in holder.items():
                if isinstance(value, Tensor):
                    found[f"{prefix}.{key}" if prefix else key] = Slot(module, holder, key)
    return found


def same_memory(first: nn.Module, second: nn.Module) -> bool:
    """Whether each tensor of the first model shares its storage with the second model's tensor of that name."""
    mine, theirs = ({name: storage_of(slot.tensor) for name, slot in slots(each).items()} for each in (first, second))
    return mine.items() <= theirs.items()


def own_attributes(module: nn.Module) -> dict[str, Any]:
    """A module's attributes, as they were before a compiled call replaced its `forward`."""
    found = {name: value for name, value in vars(module).items() if name != COMPILED_CALL}
    compiled, replaced = getattr(found.get("forward"), "hal_replaces", (None, {}))
    if compiled is module:
        del found["forward"]
        found.update(replaced)
    return found


def shadow(model: nn.Module, convert: Callable[[str, Tensor], Tensor] = lambda name, tensor: tensor) -> nn.Module:
    """A copy whose tensors are new objects over `convert(name, tensor)`. Plain tensor attributes become buffers."""
    memo: dict[int, Any] = {}
    result = twin(model, convert, memo)
    for module in (memo[id(original)] for original in model.modules()):
        for name in [name for name, value in vars(module).items() if isinstance(value, Tensor)]:
            buffers_of(module)[name] = vars(module).pop(name)
            unsaved_buffers_of(module).add(name)
            vars(module)[ATTRIBUTE_BUFFERS] = (*vars(module).get(ATTRIBUTE_BUFFERS, ()), name)
    return result


def restore_attributes(model: nn.Module) -> list[Slot]:
    """Turn a shadow's `ATTRIBUTE_BUFFERS` back into attributes, so that `buffers()` gives only real ones."""
    restored = []
    for module in model.modules():
        for name in vars(module).get(ATTRIBUTE_BUFFERS, ()):
            if name in buffers_of(module):
                vars(module)[name] = buffers_of(module).pop(name)
                restored.append(Slot(module, vars(module), name))
    return restored


def twin(model: nn.Module, convert: Callable[[str, Tensor], Tensor], memo: dict[int, Any]) -> nn.Module:
    """Like `shadow`, but tensor attributes stay attributes. `memo` is deepcopy's, and may hold tensors to share."""
    modules = list(model.modules())
    memo.update({id(module): object.__new__(type(module)) for module in modules})
    for name, slot in slots(model).items():
        tensor = slot.tensor
        if id(tensor) not in memo:
            data = convert(name, tensor).detach()
            if isinstance(tensor, nn.Parameter):
                is_frozen = data.is_inference() or any(t.dtype == torch.int8 for t in leaves_of(name, data).values())
                data = nn.Parameter(data, requires_grad=tensor.requires_grad and not is_frozen)
            vars(data).update({**vars(tensor), **vars(data)})  # A wrapper subclass has its own inner tensors.
            memo[id(tensor)] = data
    with redirected(model, memo, lambda value: copied(value, memo)):
        for module in modules:
            vars(memo[id(module)]).update({name: copied(value, memo) for name, value in own_attributes(module).items()})
    for module in modules:
        children_of(memo[id(module)]).pop("forward", None)  # The placeholder for an assigned compiled model.
    result: nn.Module = memo[id(model)]
    return result


def copied(value: Any, memo: dict[int, Any]) -> Any:
    """A deep copy; or the value itself if it cannot be copied, as with locks and open files."""
    if type(value) in (bool, int, float, str) or value is None or isinstance(value, torch.fx.Graph):
        return value
    if type(value) in (OrderedDict, dict, set) and not value:  # A shortcut, for a module's many empty tables.
        return memo.setdefault(id(value), type(value)())
    known = len(memo)
    try:
        return deepcopy(value, memo)
    except Exception:
        for half_built in list(memo)[known:]:
            del memo[half_built]
    if type(value) in (list, tuple):
        return memo.setdefault(id(value), type(value)(copied(item, memo) for item in value))
    if isinstance(value, dict):
        memo[id(value)] = own = copy.copy(value)
        own.update({key: copied(item, memo) for key, item in value.items()})
        return own
    return value


def on_scratch(model: nn.Module, action: Callable[[nn.Module], T]) -> T:
    """Run `action` on a scratch copy: a shadow whose tensors it may write to."""

    def attempt(guard: WriteGuard | None) -> T:
        scratch = shadow(model, lambda _, t: t if guard and isinstance(t, nn.Parameter) else t.clone())
        with guard or contextlib.nullcontext():
            return action(scratch)

    return sparing_parameters(model, attempt)


def sparing_parameters(model: nn.Module, attempt: Callable[[WriteGuard | None], T]) -> T:
    """Run `attempt` with a guard, so that it can share the parameters. If that fails, pass None: it must copy them."""
    with contextlib.suppress(Exception):
        guard = WriteGuard({storage_of(parameter) for parameter in model.parameters()} - {0})
        result = attempt(guard)
        if not guard.tripped:
            return result
    return attempt(None)


def in_eval(model: nn.Module) -> nn.Module:
    """A shadow in eval mode, except for modules that were put in training mode by hand."""
    if not model.training:
        return shadow(model)

    def evaluate(scratch: nn.Module) -> nn.Module:
        by_hand = trained_by_hand(scratch)
        with contextlib.suppress(NotImplementedError):  # Exported programs have their mode built in.
            scratch.eval()  # An override may write weights, as LoRA layers do.
        for module in scratch.modules():
            vars(module)["training"] = id(module) in by_hand
        return scratch

    if all(type(module).train is nn.Module.train for module in model.modules()):
        return evaluate(shadow(model))
    return on_scratch(model, evaluate)


class WriteGuard(OperatorMode):
    """Raises before an operator writes to a storage at one of the `addresses`, and notes that in `tripped`."""

    def __init__(self, addresses: set[int]) -> None:
        super().__init__()
        self._addresses = addresses
        self.tripped = False

    def call(self, op: Any, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
        for _, value, written in arguments_of(op, args, kwargs):
            for tensor in (value if isinstance(value, (list, tuple)) else [value]) if written else ():
                if isinstance(tensor, Tensor) and storage_of(tensor) in self._addresses:
                    self.tripped = True
                    raise RuntimeError(f"{op} would write to a parameter")
        return op(*args, **kwargs)
