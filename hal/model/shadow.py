"""Copies of a model that share its weights' memory, so that hal never has to touch the caller's."""

from __future__ import annotations

import contextlib
import copy
from typing import Any, Callable, NamedTuple, TypeVar

import torch
from torch import Tensor, nn
from torch.utils._python_dispatch import TorchDispatchMode

from hal.model.closures import redirected

T = TypeVar("T")


class Slot(NamedTuple):
    """Where a module keeps one tensor: in its parameters, its buffers or its plain attributes."""

    module: nn.Module
    holder: dict[str, Any]
    key: str

    @property
    def tensor(self) -> Any:
        """What the slot holds now."""
        return self.holder.get(self.key)


def slots(model: nn.Module) -> dict[str, Slot]:
    """Every tensor that a module holds directly, by its dotted name. Tied tensors have several names."""
    found = {}
    for prefix, module in model.named_modules():
        for holder in (module._parameters, module._buffers, vars(module)):
            for key, value in holder.items():
                if isinstance(value, Tensor):
                    found[f"{prefix}.{key}" if prefix else key] = Slot(module, holder, key)
    return found


def shadow(model: nn.Module, convert: Callable[[Tensor], Tensor] = lambda tensor: tensor) -> nn.Module:
    """A copy whose tensors are new objects over `convert(tensor)`. Plain tensor attributes become buffers."""
    modules = list(model.modules())
    memo: dict[int, Any] = {id(module): object.__new__(type(module)) for module in modules}
    for slot in slots(model).values():
        tensor = slot.tensor
        if id(tensor) not in memo:
            data = convert(tensor).detach()
            if isinstance(tensor, nn.Parameter):
                data = nn.Parameter(data, requires_grad=tensor.requires_grad and not data.is_inference())
            vars(data).update(vars(tensor))
            memo[id(tensor)] = data
    with redirected(model, memo, lambda value: _copy(value, memo)):
        for module in modules:
            vars(memo[id(module)]).update({name: _copy(value, memo) for name, value in vars(module).items()})
    for module in modules:
        twin = memo[id(module)]
        # Module.compile() leaves a closure over the original here.
        vars(twin).pop("_compiled_call_impl", None)
        for name in [name for name, value in vars(twin).items() if isinstance(value, Tensor)]:
            twin._buffers[name] = vars(twin).pop(name)
            twin._non_persistent_buffers_set.add(name)
    result: nn.Module = memo[id(model)]
    return result


def _copy(value: Any, memo: dict[int, Any]) -> Any:
    """A deep copy; or the value itself where it has none, as with locks and open files."""
    if isinstance(value, torch.fx.Graph):
        return value
    if isinstance(value, (dict, set)) and not value and type(value).__module__ in ("builtins", "collections"):
        return memo.setdefault(id(value), copy.copy(value))
    known = len(memo)
    try:
        return copy.deepcopy(value, memo)
    except Exception:
        for half_built in list(memo)[known:]:
            del memo[half_built]
    if type(value) in (list, tuple):
        return memo.setdefault(id(value), type(value)(_copy(item, memo) for item in value))
    if isinstance(value, dict):
        memo[id(value)] = twin = copy.copy(value)
        twin.update({key: _copy(item, memo) for key, item in value.items()})
        return twin
    return value


def on_scratch(model: nn.Module, action: Callable[[nn.Module], T]) -> T:
    """Run `action` on a shadow that it may write to.

    Parameters are large and seldom written, so they are copied only if an attempt without copies fails.
    """
    guard = _WriteGuard({_address(parameter) for parameter in model.parameters()} - {0})
    scratch = shadow(model, lambda tensor: tensor if isinstance(tensor, nn.Parameter) else tensor.clone())
    with contextlib.suppress(Exception), guard:
        result = action(scratch)
        if not guard.tripped:
            return result
    return action(shadow(model, Tensor.clone))


def in_eval(model: nn.Module) -> nn.Module:
    """A shadow in eval mode."""
    if not any(module.training for module in model.modules()):
        return shadow(model)

    def evaluate(scratch: nn.Module) -> nn.Module:
        try:
            scratch.eval()  # An override may write weights, as LoRA layers do.
        except NotImplementedError:  # Exported programs have their mode built in.
            for module in scratch.modules():
                module.training = False
        return scratch

    if all(type(module).train is nn.Module.train for module in model.modules()):
        return evaluate(shadow(model))
    return on_scratch(model, evaluate)


def _address(tensor: Tensor) -> int:
    try:
        return tensor.untyped_storage().data_ptr()
    except (RuntimeError, NotImplementedError):
        return 0


class _WriteGuard(TorchDispatchMode):
    """Stops an operator before it writes to protected memory."""

    def __init__(self, addresses: set[int]) -> None:
        super().__init__()  # type: ignore[no-untyped-call]
        self._addresses = addresses
        self.tripped = False

    @classmethod
    def ignore_compile_internals(cls) -> bool:
        return True  # Otherwise Dynamo gives up for good on code that it meets here, such as torch.cond's.

    @classmethod
    def _should_skip_dynamo(cls) -> bool:
        return False  # Otherwise torch imports Dynamo, which takes seconds, just to switch it off.

    def __torch_dispatch__(self, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        for position, argument in enumerate(op._schema.arguments):
            if argument.alias_info is not None and argument.alias_info.is_write:
                value = args[position] if position < len(args) else kwargs.get(argument.name)
                written = value if isinstance(value, (list, tuple)) else [value]
                if any(isinstance(t, Tensor) and _address(t) in self._addresses for t in written):
                    self.tripped = True
                    raise RuntimeError(f"{op} would write to a parameter")
        return op(*args, **kwargs)
