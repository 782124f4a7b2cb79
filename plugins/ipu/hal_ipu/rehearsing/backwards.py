"""Finding a `torch.autograd.Function` that needs its own backward. PopTorch only differentiates the forward."""

from __future__ import annotations

from contextlib import ExitStack, contextmanager
from typing import Any, Callable, Iterable, Iterator, Sequence
from unittest import mock

import torch
from torch import Tensor, nn
from torch.utils._pytree import tree_flatten

_SCALES = (1.0, 1e4)
"""The magnitudes of the grad_outputs that a backward is tried on. Clipping shows only at large magnitudes."""
_TOLERANCE = 1e-3


@contextmanager
def recording_calls(functions: Iterable[Any]) -> Iterator[list[tuple[Any, list[Any]]]]:
    """Collect each call of these subclasses of `torch.autograd.Function`, with copies of its arguments."""
    calls: list[tuple[Any, list[Any]]] = []

    def recording(function: Any, forward: Callable[..., Any]) -> Any:
        def record(*arguments: Any) -> Any:
            calls.append((function, _copies(arguments[_takes_context(function) :])))
            return forward(*arguments)

        return staticmethod(record)

    with ExitStack() as stack:
        for function in functions:
            stack.enter_context(mock.patch.object(function, "forward", recording(function, function.forward)))
        yield calls


def needs_own_backward(function: Any, arguments: Sequence[Any], model: nn.Module) -> bool:
    """Whether the backward writes to a tensor, or gives other gradients than differentiating the forward does."""

    def forward_alone(*given: Any) -> Any:
        context: Any = torch.autograd.function.FunctionCtx()
        context.needs_input_grad = tuple(getattr(each, "requires_grad", False) for each in given)
        return function.forward(*[context] * _takes_context(function), *given)

    try:
        own, derived = (_effects(run, arguments, model) for run in (function.apply, forward_alone))
    except RuntimeError:  # Its forward cannot be differentiated.
        return True
    return any(not (a - b).norm() <= _TOLERANCE * a.norm() for a, b in zip(own, derived))


def _effects(run: Callable[..., Any], arguments: Sequence[Any], model: nn.Module) -> list[Tensor]:
    """The gradients; and then the arguments and the model's buffers as the backward leaves them."""
    generator, leaves = torch.Generator().manual_seed(0), _copies(arguments)
    tracked = [each for each in leaves if getattr(each, "requires_grad", False)]
    found: list[Tensor] = []
    with ExitStack() as stack, torch.enable_grad():
        for buffer in model.buffers():
            stack.callback(setattr, buffer, "data", buffer.data)
            buffer.data = buffer.data.clone()
        given = [each.clone() if isinstance(each, Tensor) else each for each in leaves]  # A forward may write to them.
        results = [each for each in tree_flatten(run(*given))[0] if getattr(each, "requires_grad", False)]
        for scale in _SCALES if tracked else ():
            cotangents = [torch.randn(each.shape, generator=generator, dtype=each.dtype) * scale for each in results]
            gradients = torch.autograd.grad(results, tracked, cotangents, retain_graph=True, allow_unused=True)
            found += [torch.zeros_like(leaf) if each is None else each for leaf, each in zip(tracked, gradients)]
        found += [each for each in (*given, *model.buffers()) if isinstance(each, Tensor)]
        return [each.detach().double().nan_to_num() for each in found]


def _takes_context(function: Any) -> bool:
    return function.setup_context is torch.autograd.Function.setup_context


def _copies(arguments: Iterable[Any]) -> list[Any]:
    """float16 becomes float32, since not every torch has float16 on the CPU."""

    def copy(tensor: Tensor) -> Tensor:
        dtype = torch.float32 if tensor.dtype == torch.float16 else tensor.dtype
        return tensor.detach().to(dtype, copy=True).requires_grad_(tensor.requires_grad)

    return [copy(each) if isinstance(each, Tensor) else each for each in arguments]
