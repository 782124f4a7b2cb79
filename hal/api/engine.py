"""`hal.Engine`: many generations at once, on one compiled model."""

from __future__ import annotations

import operator
import weakref
from typing import Any, Callable, Sequence

import torch
from torch import Tensor

from hal.api.module import CompiledModel
from hal.dispatch.dispatcher import Dispatcher
from hal.errors import ConfigError, IncompatibleConfigError, IndexRangeError, InputError
from hal.frontend.saved import SavedModel
from hal.integrations.transformers import steps
from hal.integrations.transformers.releases import is_modern
from hal.integrations.transformers.requests import plan_for, request_for, too_long_error
from hal.integrations.transformers.saved import generator_of
from hal.integrations.transformers.wrappers import generates, unwrapped
from hal.jobs.generate.engine.request import Request
from hal.jobs.generate.engine.runner import Runner
from hal.jobs.generate.engine.worker import Worker
from hal.jobs.generate.layout import Layout
from hal.jobs.generate.library import Tokens
from hal.jobs.generate.probing import find_layout, with_working_layout
from hal.jobs.generate.programs import Programs, refuse_unsuited

MAX_SLOTS = 1024
_USUAL_LENGTH = 4096
_PLAINEST = {"max_new_tokens": 2, "do_sample": False, "num_beams": 1, "num_return_sequences": 1}


class Engine:
    """Runs the requests of any number of threads in shared steps, on a thread of its own.

    It compiles all that it needs before it returns. `progress` gets the number of programs done, and their total.
    """

    def __init__(
        self,
        model: CompiledModel,
        slots: int = 8,
        *,
        max_length: int | None = None,
        max_queue: int = 512,
        progress: Callable[[int, int], object] | None = None,
    ) -> None:
        """Up to `slots` requests run at once, each of up to `max_length` tokens, and up to `max_queue` more wait."""
        generator = _generator(model)
        limit = steps.max_positions(generator)
        self.slots, self._model = _count("slots", slots, 1, MAX_SLOTS), model
        usual = min(limit or _USUAL_LENGTH, _USUAL_LENGTH)
        self.max_length = _count("max_length", usual if max_length is None else max_length, 2, limit)
        """The most tokens in a prompt and its answer together."""
        max_queue, self._device = _count("max_queue", max_queue, 0, None), generator.device

        planned = plan_for(model, torch.zeros(1, 2, dtype=torch.long, device=self._device), _PLAINEST)
        tokens = planned.second.tokens
        dispatcher = planned.generation.steps.dispatcher_for(tokens, {})
        refuse_unsuited(dispatcher)
        layout = find_layout(steps, dispatcher.current().source, dispatcher.selection, tokens, {})
        if not layout.vocabulary:
            is_saved = isinstance(model.original, SavedModel)
            what = "an artifact from an earlier hal" if is_saved else f"the {model.report.backend} backend"
            help = "compile the model again, or use generate()" if is_saved else "use generate()"
            raise IncompatibleConfigError(f"an engine does not run on {what}", help=help, stage="config")

        def warm(layout: Layout) -> Runner:
            runner = Runner(_FixedPrograms(dispatcher, layout, tokens), tokens, self.slots, self.max_length)
            runner.warm_up(progress)
            return runner

        runner = with_working_layout(dispatcher, layout, tokens, warm)
        self._vocabulary = vars(generator.get_input_embeddings()).get("num_embeddings", layout.vocabulary)
        self._inputs = list(tokens)
        self._worker = Worker(runner, self.slots, max_queue)
        self._close = weakref.finalize(self, self._worker.close)

    def submit(self, input_ids: Sequence[int] | Tensor, **settings: Any) -> TokenStream:
        """Start a request for one prompt, with the settings of `generate` and its own `seed`. It does not wait."""
        request = request_for(self._model, self._prompt(input_ids), settings, self.max_length)
        if others := [name for name in request.prompt if name not in self._inputs]:
            raise InputError(
                f"an engine takes no {others[0]}", help="leave that out, or use generate()", stage="inputs"
            )
        self._worker.submit(request)
        return TokenStream(self, request)

    def close(self) -> None:
        """Free the cache. Requests that have not ended raise, and so do later ones. The model stays open."""
        self._close()

    def __enter__(self) -> Engine:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    def __repr__(self) -> str:
        return f"Engine({self._model!r}, slots={self.slots}, max_length={self.max_length})"

    def _prompt(self, input_ids: Any) -> Tensor:
        """The prompt as [1, tokens]."""
        help = "give one prompt's token ids, as a list or as a [1, n] tensor"
        try:
            row = input_ids.tolist() if hasattr(input_ids, "tolist") else input_ids
            row = row[0] if len(row) == 1 and isinstance(row[0], list) else row
            if len(row) >= self.max_length:
                raise too_long_error(f"the prompt has {len(row)} tokens before its answer", self.max_length)
            ids = [*map(operator.index, row)]
        except (TypeError, KeyError) as error:
            raise InputError(f"{input_ids!r:.60} is not a prompt", help=help, stage="inputs") from error
        if not ids:
            raise InputError("there are no tokens to generate from", help=help, stage="inputs")
        if unknown := [token for token in ids if not 0 <= token < self._vocabulary]:
            message = f"the prompt has the token {unknown[0]}, and the vocabulary has {self._vocabulary}"
            raise IndexRangeError(message, help="use the model's own tokenizer", stage="inputs")
        return torch.tensor([ids], device=self._device)


class TokenStream:
    """An iterator of one request's new token ids. If the request fails, it raises. Dropping it cancels the request."""

    def __init__(self, engine: Engine, request: Request) -> None:
        self._engine, self._request, self._is_over = engine, request, False

    @property
    def finish_reason(self) -> str | None:
        """Once the request has ended: "stop", "length", "cancelled" or "error"."""
        ending = self._request.ending
        return "error" if isinstance(ending, BaseException) else ending

    def cancel(self) -> None:
        """End the request and the iteration, from any thread. Its slot is free after the step that is running."""
        self._is_over = True
        self._request.end("cancelled")

    def __iter__(self) -> TokenStream:
        return self

    def __next__(self) -> int:
        token = None if self._is_over else self._request.output.get()
        if token is not None:
            return token
        was_over, self._is_over = self._is_over, True
        if isinstance(self._request.ending, BaseException) and not was_over:
            raise self._request.ending
        raise StopIteration

    def __del__(self) -> None:
        self.cancel()  # It takes no lock, which the collector's thread might hold.


class _FixedPrograms(Programs):
    """An engine's cache is made once, so it cannot follow a change that needs another layout."""

    def __init__(self, dispatcher: Dispatcher, layout: Layout, tokens: Tokens) -> None:
        super().__init__(dispatcher, layout, {}, has_callbacks=False)
        self._tokens = tokens

    def check_changed_model(self) -> None:
        layout = find_layout(steps, self.dispatcher.current().source, self.dispatcher.selection, self._tokens, {})
        if _shapes(layout) != _shapes(self.layout):
            message = "the model's vocabulary, layers or sliding window have changed since the engine was made"
            raise IncompatibleConfigError(message, help="make a new engine", stage="config")


def _shapes(layout: Layout) -> object:
    return layout.vocabulary, layout.windows, [shape for _, shape in layout.outlines(1, 1)]


def _generator(model: Any) -> Any:
    """The transformers model that an engine would run; or raise, if there is none."""
    if CompiledModel not in type(model).__mro__:
        message = f"an engine takes a compiled model, not a {type(model).__name__}"
        raise ConfigError(message, code="usage", help="write hal.Engine(hal.compile(model))")
    generator: Any = generator_of(model.original) if isinstance(model.original, SavedModel) else model.original
    if not generates(generator):
        message = f"a {type(generator).__name__} does not generate"
        raise IncompatibleConfigError(message, help="give a model that has transformers' generate()", stage="config")
    if generator.config.is_encoder_decoder or not is_modern():
        message = "an engine runs decoder-only models, with transformers 4.56 or later"
        raise IncompatibleConfigError(message, help="use generate()", stage="config")
    return unwrapped(generator)


def _count(name: str, value: Any, least: int, most: int | None) -> int:
    if type(value) is not int or value < least or (most is not None and value > most):
        allowed = f"{least} or more" if most is None else f"from {least} to {most}"
        raise ConfigError(f"{name} is {value!r:.40}", code="usage", help=f"give a whole number, {allowed}")
    return value
