"""Shadows: copies of a model that share its weights' memory, so that hal never has to touch the caller's model."""

from __future__ import annotations

import copy
import functools
import importlib.util
import sys
import types
from collections import OrderedDict
from contextlib import contextmanager, nullcontext, suppress
from typing import Any, Callable, Iterator, NamedTuple, Sequence, TypeVar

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
from hal.frontend.tensors import leaves_of, storage_of

T = TypeVar("T")

ATTRIBUTE_BUFFERS = "_hal_attribute_buffers"
"""An attribute of a shadow's module. It names the buffers that are plain attributes in the caller's model."""
_FUNCTION_DEPTH = 4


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
    with _redirecting_functions(model, memo):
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
        return _deepcopy(value, memo)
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
        with guard or nullcontext():
            return action(scratch)

    return sparing_parameters(model, attempt)


def sparing_parameters(model: nn.Module, attempt: Callable[[WriteGuard | None], T]) -> T:
    """Run `attempt` with a guard, so that it can share the parameters. If that fails, pass None: it must copy them."""
    with suppress(Exception):
        guard = WriteGuard({storage_of(parameter) for parameter in model.parameters()} - {0})
        result = attempt(guard)
        if not guard.tripped:
            return result
    return attempt(None)


def trained_by_hand(model: nn.Module) -> set[int]:
    """The ids of the modules that are in training mode inside a module in eval mode, as for Monte Carlo dropout.

    They keep their mode. Any other module is in training mode only because nobody has called `eval()`.
    """
    outermost = [module for module in model.modules() if _is_in_eval(module)]
    inside = {id(child): child for module in outermost for child in module.children() if not _is_in_eval(child)}
    return {id(module) for child in inside.values() for module in child.modules() if not _is_in_eval(module)}


@contextmanager
def evaluating(model: nn.Module) -> Iterator[None]:
    """For one call, put the model in eval mode, apart from the modules that are `trained_by_hand`."""
    switched = [module for module in model.modules() if not _is_in_eval(module)]
    by_hand = trained_by_hand(model) if switched else ()
    switched = [module for module in switched if id(module) not in by_hand]
    try:
        for module in switched:
            module.training = False
        yield
    finally:
        for module in switched:
            module.training = True


def _is_in_eval(module: nn.Module) -> bool:
    return not getattr(module, "training", False)  # A frozen TorchScript module has no mode.


def in_eval(model: nn.Module) -> nn.Module:
    """A shadow in eval mode, except for modules that were put in training mode by hand."""
    if not model.training:
        return shadow(model)

    def evaluate(scratch: nn.Module) -> nn.Module:
        by_hand = trained_by_hand(scratch)
        with suppress(NotImplementedError):  # Exported programs have their mode built in.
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


def _deepcopy_with_functions() -> Callable[[Any, dict[int, Any]], Any]:
    """From Python 3.14, deepcopy looks for no function in its memo. So hal has its own instance of the module."""
    spec: Any = importlib.util.find_spec("copy")
    module: Any = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(module)
    module._atomic_types -= {types.FunctionType}
    module._deepcopy_dispatch[types.FunctionType] = lambda function, memo: function
    return module.deepcopy  # type: ignore[no-any-return]


_deepcopy = _deepcopy_with_functions() if sys.version_info >= (3, 14) else copy.deepcopy


def _functions(model: nn.Module) -> list[types.FunctionType]:
    """The functions inside the modules' attributes: in containers, hook tables, partials and closures."""
    found: dict[int, types.FunctionType] = {}

    def visit(value: Any, depth: int) -> None:
        if isinstance(value, types.FunctionType):
            if id(value) not in found:
                found[id(value)] = value
                for inner in _enclosed(value):
                    visit(inner, _FUNCTION_DEPTH)
        elif depth < _FUNCTION_DEPTH and isinstance(value, (dict, list, tuple, functools.partial)):
            parts = (value.func, value.args, value.keywords) if isinstance(value, functools.partial) else value
            for inner in parts.values() if isinstance(parts, dict) else parts:
                visit(inner, depth + 1)

    visit([vars(module) for module in model.modules()], -2)
    return list(found.values())


@contextmanager
def _redirecting_functions(model: nn.Module, memo: dict[int, Any]) -> Iterator[None]:
    """Surrounds the copying of a model with deepcopy's `memo`.

    deepcopy shares functions, such as hooks and lambdas, so they would go on reading and writing the original model.
    Each function that refers to the model gets a clone in `memo`, whose variables then point into the model's copy.
    """
    functions = _functions(model)
    modules = list(model.modules()) if functions else []
    owned = {*memo, *(id(v) for m in modules for v in vars(m).values() if isinstance(v, (dict, list, set)))}

    def is_owned(value: Any) -> bool:
        """Whether the value is a part of the model, a method of one, or a dict whose keys are its modules."""
        has_modules_as_keys = isinstance(value, dict) and isinstance(first := next(iter(value), None), nn.Module)
        owner = value.__self__ if isinstance(value, types.MethodType) else value
        return id(owner) in owned or (has_modules_as_keys and id(first) in owned)

    def needs_copy(value: Any) -> bool:
        return isinstance(value, Tensor) or is_owned(value)

    clones: list[tuple[Any, Any]] = []
    for function in [*reversed(functions)] * 2:  # Twice: a wrapper needs a clone if the function inside has one.
        uses_owned_global = any(is_owned(function.__globals__.get(name)) for name in function.__code__.co_names)
        if id(function) not in memo and (uses_owned_global or any(map(needs_copy, _enclosed(function)))):
            cells = tuple(
                types.CellType() if needs_copy(_content(cell)) else cell for cell in function.__closure__ or ()
            )
            names = dict(function.__globals__) if uses_owned_global else function.__globals__
            memo[id(function)] = clone = types.FunctionType(function.__code__, names, function.__name__, None, cells)
            clone.__kwdefaults__ = function.__kwdefaults__
            vars(clone).update(vars(function))
            owned.add(id(function))
            clones.append((function, clone))
    yield
    for function, clone in clones:
        for old, new in zip(function.__closure__ or (), clone.__closure__ or ()):
            if new is not old:
                new.cell_contents = copied(old.cell_contents, memo)
        clone.__defaults__ = tuple(copied(v, memo) if needs_copy(v) else v for v in function.__defaults__ or ())
        for name in function.__code__.co_names if clone.__globals__ is not function.__globals__ else ():
            if is_owned(function.__globals__.get(name)):
                clone.__globals__[name] = copied(function.__globals__[name], memo)


def _enclosed(function: types.FunctionType) -> list[Any]:
    return [*map(_content, function.__closure__ or ()), *(function.__defaults__ or ())]


def _content(cell: Any) -> Any:
    try:
        return cell.cell_contents
    except ValueError:  # The variable is not assigned yet.
        return None
