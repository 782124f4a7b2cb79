"""The IPU's number types, on the CPU."""

from __future__ import annotations

from typing import Any, Iterator

import torch
from torch import Tensor
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_flatten, tree_map

from hal import InputError
from hal_ipu.rehearsing.tracking import Tracker

_INT32 = torch.iinfo(torch.int32)
_LARGEST_HALF = torch.finfo(torch.float16).max
_CONVERSIONS = ("_to_copy", "copy_", "clone", "_local_scalar_dense")


def out_of_range(name: str, tensor: Tensor) -> Iterator[InputError]:
    """An error if narrowing to 32 bits would change a value, which PopTorch does silently."""
    if tensor.dtype == torch.int64 and tensor.numel():
        for value in (int(tensor.min()), int(tensor.max())):
            if not _INT32.min <= value <= _INT32.max:
                yield InputError(
                    f"{name} holds {value}, but an IPU narrows int64 to 32 bits (int32)",
                    code="integer-range",
                    help=f"keep integers between {_INT32.min} and {_INT32.max}",
                )
                return


class IpuArithmetic(TorchDispatchMode):
    """Integers wrap at 32 bits, float64 is float32, and float16 is rounded after each operator.

    torch 2.0.1 has no float16 products on the CPU, so each operator is computed in float32.
    """

    def __init__(self, tracker: Tracker | None = None) -> None:
        super().__init__()  # type: ignore[no-untyped-call]
        self.tracker = tracker or Tracker()
        self.overflow: str | None = None
        """The first value that overflowed its type, and where."""

    @classmethod
    def _should_skip_dynamo(cls) -> bool:
        return False

    def __torch_dispatch__(self, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs, name = kwargs or {}, op.overloadpacket.__name__
        if any(result.alias_info is not None and not result.alias_info.is_write for result in op._schema.returns):
            return op(*args, **kwargs)  # A view computes nothing.
        leaves = tree_flatten((args, kwargs))[0]
        operands = [leaf for leaf in leaves if isinstance(leaf, Tensor)]
        in_half = any(t.dtype == torch.float16 for t in operands) or any(leaf is torch.float16 for leaf in leaves)
        if in_half and name not in _CONVERSIONS and torch.Tag.inplace_view not in op.tags:
            result = _through_float32(op, args, kwargs, leaves)
        elif name.startswith("bitwise_"):  # torch 2.0.1 cannot pass a number back to their tensor overloads.
            result = op.overloadpacket(*args, **kwargs)
        else:
            result = op(*args, **kwargs)
        for tensor in tree_flatten(result)[0] if "empty" not in name else ():
            if isinstance(tensor, Tensor) and tensor.numel() and not tensor.is_sparse:
                self._narrow(tensor, name, operands)
        return result

    def _narrow(self, tensor: Tensor, name: str, operands: list[Tensor]) -> None:
        lost = None
        if tensor.dtype in (torch.int64, torch.float64):
            narrow = tensor.to(torch.int32 if tensor.dtype == torch.int64 else torch.float32).to(tensor.dtype)
            if not torch.equal(narrow, tensor):
                lost = "int32" if tensor.dtype == torch.int64 else None
                tensor.copy_(narrow)
        elif tensor.dtype == torch.float16 and self.overflow is None and tensor.isinf().any():
            # Masks are built from the type's lowest value, and may harmlessly go past it.
            floats = [t.float().abs() for t in operands if t.is_floating_point() and t.numel() and t is not tensor]
            extreme = any(((t == _LARGEST_HALF) | (t > 1e30)).any() for t in floats)
            lost = "float16" if floats and not extreme and "fill" not in name else None
        if lost and self.overflow is None:
            self.overflow = f"{lost} overflows in aten::{name}, in {self.tracker.current or 'the top module'}"


def _through_float32(op: Any, args: Any, kwargs: dict[str, Any], leaves: list[Any]) -> Any:
    originals: dict[int, Tensor] = {}

    def widen(leaf: Any) -> Any:
        if isinstance(leaf, Tensor) and leaf.dtype == torch.float16:
            wide = leaf.float()
            originals[id(wide)] = leaf
            return wide
        return torch.float32 if leaf is torch.float16 else leaf

    wide_args, wide_kwargs = tree_map(widen, (args, kwargs))
    result = op(*wide_args, **wide_kwargs)
    named = {**dict(zip((argument.name for argument in op._schema.arguments), wide_args)), **wide_kwargs}
    for argument in op._schema.arguments:
        # Batch norm writes its running statistics without declaring it.
        written = argument.alias_info is not None or (argument.name.startswith("running_") and named.get("training"))
        for wide in tree_flatten(named.get(argument.name))[0] if written else ():
            if id(wide) in originals:
                originals[id(wide)].copy_(wide)

    # With float32 beside float16, or asked for, the result is float32.
    mixed = any(
        leaf is torch.float32 or (isinstance(leaf, Tensor) and leaf.dtype == torch.float32 and leaf.dim())
        for leaf in leaves
    )
    keep_wide = mixed and not any(leaf is torch.float16 for leaf in leaves)

    def round_result(leaf: Any) -> Any:
        if not isinstance(leaf, Tensor) or leaf.dtype != torch.float32 or any(leaf is given for given in leaves):
            return leaf
        return originals[id(leaf)] if id(leaf) in originals else leaf if keep_wide else leaf.half()

    return tree_map(round_result, result)
