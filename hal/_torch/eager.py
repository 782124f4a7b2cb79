"""Private names of modules, tensors, operators and dispatch modes."""

from __future__ import annotations

import functools
from contextlib import ExitStack, contextmanager, suppress
from operator import attrgetter, itemgetter
from typing import Any, Callable, Iterator, Sequence

import torch
from torch import Tensor, nn
from torch._C import _is_any_autocast_enabled, _set_grad_enabled
from torch._ops import OpOverload
from torch.nn.modules.module import _global_forward_hooks, _global_forward_pre_hooks
from torch.utils._python_dispatch import TorchDispatchMode, _disable_current_modes
from torch.utils._pytree import tree_flatten, tree_map, tree_unflatten

from hal._torch.patches import Target, patch

__all__ = ["OpOverload", "tree_flatten", "tree_map", "tree_unflatten"]

MODULE_TABLES = ("_parameters", "_buffers", "_modules", "_non_persistent_buffers_set")
HOOK_TABLES = ("_forward_pre_hooks", "_forward_hooks")
GLOBAL_HOOKS = (_global_forward_pre_hooks, _global_forward_hooks)
WRAPPED_MODULE = "_orig_mod"
"""The attribute in which the result of `torch.compile` holds the original module."""
COMPILED_CALL = "_compiled_call_impl"
"""The attribute that `Module.compile` sets."""
RNN_WEIGHT_LISTS = ("_flat_weights", "_flat_weight_refs")
"""The attributes in which a recurrent layer caches its named weights."""

parameters_of, buffers_of, children_of, unsaved_buffers_of = map(attrgetter, MODULE_TABLES)
hook_tables_in = itemgetter(*HOOK_TABLES, "_backward_pre_hooks", "_backward_hooks")
"""Gives all four tables of hooks, from a module's `__dict__`."""
keyword_hooks_of = attrgetter("_forward_hooks", "_forward_hooks_with_kwargs")
"""Gives a module's forward hooks, and the table that says which of them take keyword arguments."""
call_with_hooks: Callable[..., Any] = nn.Module._call_impl
version_of, version_and_shape_of = attrgetter("_version"), attrgetter("_version", "shape")
any_autocast = _is_any_autocast_enabled
set_grad_enabled = _set_grad_enabled
without_operator_modes = _disable_current_modes
is_view = Tensor._is_view
is_mutable = attrgetter("_schema.is_mutable")
"""Gives whether an operator writes to an argument."""


class OperatorMode(TorchDispatchMode):
    """Inside its `with` block, each operator that this thread runs goes through `call`."""

    def __init__(self) -> None:
        super().__init__()  # type: ignore[no-untyped-call]

    def call(self, op: Any, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
        raise NotImplementedError

    def __torch_dispatch__(self, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        try:
            return self.call(op, args, kwargs or {})
        except RuntimeError as error:
            if "Expected a value of type 'Tensor'" not in str(error):
                raise
            # torch 2.0 hands a mode a number where some overloads take only a tensor.
            return op.overloadpacket(*args, **(kwargs or {}))

    @classmethod
    def ignore_compile_internals(cls) -> bool:
        return True  # Otherwise Dynamo gives up for good on code that it meets here, such as torch.cond's.

    @classmethod
    def _should_skip_dynamo(cls) -> bool:
        return False  # Otherwise torch imports Dynamo, which takes seconds, just to switch it off.

    supports_higher_order_operators = True


@contextmanager
def without_function_mode(mode: Any) -> Iterator[None]:
    """Take one `TorchFunctionMode` off this thread's stack for a while, if it is there."""

    def replace(modes: Sequence[Any]) -> None:
        for _ in range(torch._C._len_torch_function_stack()):
            torch._C._pop_torch_function_stack()
        for each in modes:
            torch._C._push_on_torch_function_stack(each)

    stack = torch.overrides._get_current_function_mode_stack()
    replace([each for each in stack if each is not mode])
    try:
        yield
    finally:
        replace(stack)


NATIVE_LIBRARY = torch._C.__file__
"""torch's extension module, through which ctypes reaches the symbols of OpenMP and MKL."""


def arguments_of(op: Any, args: Sequence[Any], kwargs: dict[str, Any]) -> Iterator[tuple[str, Any, bool]]:
    """For each parameter of an operator: its name, its value in this call, and whether the operator writes to it."""
    for position, parameter in enumerate(op._schema.arguments if isinstance(op, OpOverload) else ()):
        value = args[position] if position < len(args) else kwargs.get(parameter.name)
        yield parameter.name, value, parameter.alias_info is not None and parameter.alias_info.is_write


def named_arguments(op: Any, args: Sequence[Any], kwargs: dict[str, Any]) -> dict[str, Any]:
    """Each parameter's value in this call of an operator, which may be its default."""
    parameters = op._schema.arguments
    return {**{p.name: p.default_value for p in parameters}, **dict(zip((p.name for p in parameters), args)), **kwargs}


def operator_named(name: str) -> Any:
    """The default overload of an ATen operator, whose name may be private."""
    return getattr(torch.ops.aten, name).default


def schema_of(op: Any) -> str:
    """An operator's parameters and results, as `torch.library` writes them after its name."""
    return "(" + str(op._schema).partition("(")[2]


def grouped_product() -> Any:
    """The operator that multiplies each run of rows by a matrix of its own, if this torch has it."""
    return getattr(getattr(torch.ops.aten, "_grouped_mm", None), "default", None)


def assert_at_run_time(holds: Any, message: str) -> None:
    """An assertion on a tensor of one element, which a graph keeps."""
    torch.ops.aten._assert_async.msg(holds, message)


def scalar_assertion() -> Any:
    """The operator that asserts a `SymBool`."""
    return torch.ops.aten._assert_scalar.default


def run_kernel(op: Any, args: Sequence[Any], kwargs: dict[str, Any], mode: Any) -> Any:
    """Run an operator's kernel, so that `mode` sees the operators that the kernel calls, but not `op` itself."""
    device = next((value.device.type.upper() for value in args if isinstance(value, Tensor)), "CPU")
    for key in (device, "CompositeExplicitAutograd"):
        if torch._C._dispatch_has_kernel_for_dispatch_key(op.name(), key):
            with mode:
                return op._op_dk(torch._C._dispatch_key_parse(key), *args, **kwargs)
    return op(*args, **kwargs)


def move_with(module: nn.Module, convert: Callable[[Tensor], Tensor]) -> None:
    """Convert each of the module's tensors in place, as `to` and `cuda` do."""
    module._apply(convert)


def tables_of_handle(handle: Any) -> list[dict[int, Any]]:
    """The dicts from which a `RemovableHandle` removes its hook. Before torch 2.1 it has at most one extra dict."""
    extra = handle.extra_dict_ref or ()
    tables = (reference() for reference in (handle.hooks_dict_ref, *(extra if isinstance(extra, tuple) else [extra])))
    return [table for table in tables if table is not None]


def is_sole_owner(tensor: Tensor) -> bool:
    """Whether no other tensor shares this tensor's storage, apart from its base if it is a view."""
    storage = tensor.untyped_storage()  # This counts as one user.
    return bool(torch._C._storage_Use_Count(storage._cdata) <= 2 + tensor._is_view())


def has_native_owner(tensor: Tensor) -> bool:
    """Whether C++ code holds this very tensor, as a DLPack capsule does."""
    return bool(tensor._use_count() > 1)  # type: ignore[attr-defined]


HAS_COPY_ON_WRITE = hasattr(torch._C, "_is_cow_tensor")
"""Whether storages can be copy-on-write, as they can from torch 2.3."""
is_copy_on_write: Callable[[Tensor], bool] = getattr(torch._C, "_is_cow_tensor", lambda tensor: False)
storage_address: Callable[[Tensor], int] = getattr(torch._C, "_data_address", lambda t: t.untyped_storage().data_ptr())
"""Unlike `data_ptr`, it asks for no write access, and so leaves a storage copy-on-write."""


def mark_copy_on_write(tensor: Tensor) -> None:
    """Make the tensor's storage copy-on-write, with no second owner. Raises unless PyTorch allocated the memory."""
    _make_resizing_clear_marks()
    torch._lazy_clone(tensor)


@functools.lru_cache(maxsize=None)
def _make_resizing_clear_marks() -> ExitStack:
    """torch cannot resize a copy-on-write storage: each later write fails an internal assertion.

    So the methods that resize first ask for write access, which clears the mark. The patch stays, as the marks do:
    the cache keeps its stack open.
    """

    def clearing_mark(target: Target) -> Callable[..., Any]:
        @functools.wraps(target.original)
        def resize(self: Any, *args: Any, **kwargs: Any) -> Any:
            if isinstance(self, torch.UntypedStorage):
                if self.device.type != "meta":
                    self.data_ptr()
            elif type(self) in (Tensor, nn.Parameter):
                with torch._C.DisableTorchFunction(), suppress(RuntimeError):  # A sparse tensor has no storage.
                    if is_copy_on_write(self):
                        self.data_ptr()
            return target.original(self, *args, **kwargs)

        return resize

    stack = ExitStack()
    stack.enter_context(patch("resizing", clearing_mark))
    return stack


@contextmanager
def without_any_modes() -> Iterator[None]:
    """Hide hal's own operators from every dispatch mode and function mode."""
    with _disable_current_modes(), torch._C.DisableTorchFunction():
        yield


def storage_identity(tensor: Tensor) -> int:
    """Equal for tensors that share storage, even for fake ones, which have no address."""
    return int(tensor.untyped_storage()._cdata)


SOFTMAXES = (torch.ops.aten._softmax.default, torch.ops.aten._log_softmax.default)
no_torch_function: Any = torch._C._disabled_torch_function_impl
"""As a subclass's `__torch_function__`, it leaves every call to `__torch_dispatch__`."""


def wrapper_tensor(cls: Any, like: Tensor, dtype: torch.dtype) -> Any:
    """An instance of the tensor subclass `cls`, with no memory of its own."""
    return Tensor._make_wrapper_subclass(cls, like.shape, like.stride(), dtype=dtype, device=like.device)


def operator_database() -> Any:
    """PyTorch's own list of operators, with sample inputs."""
    from torch.testing._internal.common_methods_invocations import op_db

    return op_db
