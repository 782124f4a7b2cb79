"""Running a copy of a model on copies of its arguments, so that neither the model nor the arguments change.

Unlike `run_and_undo`, this takes models and arguments that hal cannot read, and only the first run is under a
`WriteGuard`: Dynamo traces nothing while an operator mode is active.
"""

from __future__ import annotations

import copy
import random
from contextlib import ExitStack, contextmanager, nullcontext, suppress
from typing import Any, Callable, Iterator, Mapping, Sequence

import torch
from torch import nn

from hal.errors import HalError, IndexRangeError, InputError, summarize
from hal.frontend.context import Context
from hal.frontend.encoders import following_fast_path
from hal.frontend.isolation import PrivateRng, host_draws, isolated, reseed
from hal.frontend.shadow import WriteGuard, copied, evaluating, sparing_parameters, twin
from hal.frontend.snapshots import Snapshot
from hal.frontend.source import is_lazy, unreadable
from hal.frontend.survey import Survey
from hal.frontend.tensors import find_leaves
from hal.frontend.watching import WriteMarks

Action = Callable[[nn.Module, Sequence[Any], Mapping[str, Any]], Any]


def eagerly(model: nn.Module, args: Sequence[Any], kwargs: Mapping[str, Any]) -> Any:
    """The `Action` that just calls the model."""
    return model(*args, **kwargs)


class Copies:
    """A call that can be repeated, with the same random numbers each time. `expected` is its result in eager."""

    def __init__(self, model: nn.Module, args: Sequence[Any], kwargs: Mapping[str, Any], context: Context) -> None:
        self.model, self._arguments, self._context = model, (list(args), dict(kwargs)), context
        self._shares_parameters = False
        self.uses_rng = True
        self.misleads_dynamo = False
        """Whether the model holds a `random.Random` or one of its methods. Dynamo repeats or skips their numbers."""
        self.needs_gradients = False
        """Whether forward takes gradients itself, and relies on its caller to have them on."""
        try:
            self.expected = self._first_run(None) if is_lazy(model) else sparing_parameters(model, self._first_run)
        except Exception as error:
            if not lacks_gradients(error):
                raise
            self.needs_gradients = True
            self.expected = self._first_run(None)
        self.uses_rng = self._rng.drew

    def run(self, action: Action = eagerly, precision: torch.dtype | None = None, in_eval: bool = True) -> Any:
        """Call `action` with new copies of the model and the arguments, and undo its writes to shared values."""
        with isolated(), ExitStack() as stack:
            model, (args, kwargs) = self._copy(precision)
            reseed(0)
            self._rng = PrivateRng()
            stack.callback(self._undo, Snapshot(model))
            if self.uses_rng or not in_eval:
                stack.enter_context(self._rng)
            if in_eval:
                stack.enter_context(as_compiled(model, self._context))
            with self._context.applied(False), torch.set_grad_enabled(self.needs_gradients):
                return action(model, args, kwargs)

    def fails_cleanly(self) -> bool:
        """Whether a run that fails for lack of gradients leaves the model, its arguments and the generators alone."""

        def attempt(model: nn.Module, args: Sequence[Any], kwargs: Mapping[str, Any]) -> bool:
            snapshot, draws, marks = Snapshot(model), host_draws(), WriteMarks(find_leaves((args, kwargs)))
            with suppress(RuntimeError), torch.no_grad():
                model(*args, **kwargs)
            after = Survey(model)
            written = not marks.hold() or after.weights.marks != snapshot.before.weights.marks
            drew = self._rng.drew or host_draws() != draws
            return not (written or drew or snapshot.changes(snapshot.before, after))

        return bool(self.run(attempt))

    def _first_run(self, guard: WriteGuard | None) -> Any:
        """If this run passes under a `guard`, forward writes to no parameter, and later copies can share them."""

        def guarded(model: nn.Module, args: Sequence[Any], kwargs: Mapping[str, Any]) -> Any:
            with guard or nullcontext():
                return model(*args, **kwargs)

        self._shares_parameters = guard is not None
        return self.run(guarded)

    def _copy(self, precision: torch.dtype | None) -> tuple[nn.Module, Any]:
        shared = list(self.model.parameters()) if self._shares_parameters and precision is None else []
        memo: dict[int, Any] = {id(parameter): parameter for parameter in shared}
        if unreadable(self.model):
            model = copy.deepcopy(self.model, memo)
        else:
            model = twin(self.model, lambda _, tensor: tensor.clone(), memo)
        for tensor in find_leaves(self._arguments):
            if precision is not None and tensor.is_floating_point():
                memo[id(tensor)] = tensor.to(precision, copy=True)
            elif not tensor.is_leaf:  # deepcopy takes only leaves.
                memo[id(tensor)] = tensor.detach().clone().requires_grad_()
        return model if precision is None else model.to(precision), copied(self._arguments, memo)

    def _undo(self, snapshot: Snapshot) -> None:
        changes = snapshot.undo(only_shared_with=self.model)
        self.misleads_dynamo |= any(isinstance(each.new, random.Random) for each in changes) or snapshot.drew_past_hal()


def run_copies(
    model: nn.Module, args: Sequence[Any], kwargs: Mapping[str, Any], context: Context, refusal: HalError
) -> Copies:
    """`Copies` of a call that hal has refused. Raises `InputError` if eager refuses the call too."""
    try:
        return Copies(model, args, kwargs, context)
    except Exception as error:
        if isinstance(refusal, InputError):
            raise refusal from error
        raise (IndexRangeError if isinstance(error, IndexError) else InputError)(
            f"the model itself, in eager PyTorch, fails on these inputs: {summarize(error)}",
            help="give inputs of the shapes, dtypes and ranges that the model takes",
            stage="eager",
        ) from error


def lacks_gradients(error: Exception) -> bool:
    """Whether forward took gradients while they were off. torch raises a plain RuntimeError, so only its text tells."""
    return "does not require grad" in str(error)


@contextmanager
def as_compiled(model: nn.Module, context: Context) -> Iterator[None]:
    """For one call, the model acts as its full graph would: in eval mode, with eager's values at padded positions."""
    with evaluating(model), following_fast_path(model, context.ordinary_encoders):
        yield
