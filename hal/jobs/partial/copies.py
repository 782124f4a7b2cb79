"""Running copies of a model on copies of its arguments, whatever those are, so that neither is changed."""

from __future__ import annotations

import copy
import random
from contextlib import contextmanager, nullcontext, suppress
from typing import Any, Callable, Iterator, Mapping, Sequence

import torch
from torch import Tensor, nn

from hal._torch.eager import tree_flatten
from hal.errors import HalError, IndexRangeError, InputError, summarize
from hal.frontend.context import Context
from hal.frontend.encoders import following_fast_path
from hal.frontend.isolation import PrivateRng, host_draws, isolated, reseed
from hal.frontend.modes import evaluating
from hal.frontend.shadow import WriteGuard, copied, sparing_parameters, twin
from hal.frontend.source import is_lazy, unreadable
from hal.frontend.survey import Survey
from hal.frontend.trials import Trial
from hal.frontend.writes import WriteMarks

Run = Callable[[nn.Module, Sequence[Any], Mapping[str, Any]], Any]


class Copies:
    """One call, to be run as often as need be, with the same random numbers. Making it runs it in eager."""

    def __init__(self, model: nn.Module, args: Sequence[Any], kwargs: Mapping[str, Any], context: Context) -> None:
        self.model, self._arguments = model, (list(args), dict(kwargs))
        self._context = context
        self._shares_parameters = False
        self.draws = True
        self.misleads_dynamo = False
        """Whether it holds a generator of Python's, or one's method. Dynamo then repeats or skips numbers."""
        self.needs_gradients = False
        """Whether the model takes gradients itself, and relies on its caller to have them on."""
        try:
            self.expected = self._first_run(None) if is_lazy(model) else sparing_parameters(model, self._first_run)
        except Exception as error:
            if not lacks_gradients(error):
                raise
            self.needs_gradients = True
            self.expected = self._first_run(None)
        self.draws = self._generators.drew

    def run(self, how: Run, precision: torch.dtype | None = None, in_eval: bool = True) -> Any:
        """Call `how` with new copies of the model and the arguments."""
        with isolated():
            model, (args, kwargs) = self._copy(precision)
            reseed(0)
            self._generators = PrivateRng()
            watch = self._generators if self.draws or not in_eval else nullcontext()
            mode, trial = as_compiled(model, self._context) if in_eval else nullcontext(), Trial(model)
            try:
                with watch, mode, self._context.applied(False), torch.set_grad_enabled(self.needs_gradients):
                    return how(model, args, kwargs)
            finally:
                changes = trial.undo(only_shared_with=self.model)
                has_own = any(isinstance(change.new, random.Random) for change in changes)
                self.misleads_dynamo = self.misleads_dynamo or has_own or trial.drew_past_hal()

    def fails_cleanly(self) -> bool:
        """Whether a run that fails for lack of gradients leaves the model, its arguments and the generators alone."""

        def attempt(model: nn.Module, args: Sequence[Any], kwargs: Mapping[str, Any]) -> bool:
            trial, draws = Trial(model), host_draws()
            marks = WriteMarks([value for value in tree_flatten((args, kwargs))[0] if isinstance(value, Tensor)])
            with suppress(RuntimeError), torch.no_grad():
                model(*args, **kwargs)
            after = Survey(model)
            written = not marks.hold() or after.weights.marks != trial.before.weights.marks
            drew = self._generators.drew or host_draws() != draws
            return not (written or drew or trial.changes(trial.before, after))

        return bool(self.run(attempt))

    def _first_run(self, guard: WriteGuard | None) -> Any:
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
        for value in tree_flatten(self._arguments)[0]:
            if isinstance(value, Tensor) and precision is not None and value.is_floating_point():
                memo[id(value)] = value.to(precision, copy=True)
            elif isinstance(value, Tensor) and not value.is_leaf:  # deepcopy refuses those.
                memo[id(value)] = value.detach().clone().requires_grad_()
        return model if precision is None else model.to(precision), copied(self._arguments, memo)


def run_copies(
    model: nn.Module, args: Sequence[Any], kwargs: Mapping[str, Any], context: Context, refusal: HalError
) -> Copies:
    """Copies of a call that hal has refused; or an `InputError`, if eager refuses it too."""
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
    """Whether the model failed because it takes gradients, and they were off."""
    return "does not require grad" in str(error)


def eagerly(model: nn.Module, args: Sequence[Any], kwargs: Mapping[str, Any]) -> Any:
    """Call the model, as a `Run`."""
    return model(*args, **kwargs)


@contextmanager
def as_compiled(model: nn.Module, context: Context) -> Iterator[None]:
    """For one call, the model has the modes of one that is compiled whole, and eager's values at padded positions."""
    with evaluating(model), following_fast_path(model, context.ordinary_encoders):
        yield
