"""A compiled model as the engine of transformers' `generate`."""

from __future__ import annotations

import warnings
from typing import Any, Callable, ContextManager, Mapping

from torch import nn

from hal.compiler.targets.cross_compiling import graphs_in_pytorch
from hal.dispatch.dispatcher import Dispatcher
from hal.errors import HalError, HalWarning, InputError
from hal.frontend.entries import ENTRY
from hal.frontend.examples import example_arguments
from hal.frontend.saved import read_source
from hal.integrations.transformers import steps
from hal.integrations.transformers.inputs import prompts_for
from hal.jobs.auto import Chooser
from hal.jobs.generate.cache import KeyValueCache
from hal.jobs.generate.decoder import Decoder, empty_layers
from hal.jobs.generate.entries import define_jobs
from hal.jobs.generate.library import DECODE, ENCODE, PROJECT, Layers, Memory, Tokens
from hal.jobs.generate.sizes import Sizes
from hal.jobs.partial.refusals import as_refusal
from hal.jobs.partial.router import Fallback, Whole
from hal.jobs.train.router import Trainable

_TIMED_CAPACITY = 32

define_jobs(steps)


class GenerationEngine:
    """What transformers' loop needs of a compiled model, whichever router takes that model's calls."""

    def __init__(
        self,
        program: Whole | Fallback | Trainable,
        forward: Callable[..., Any],
        unwatched: Callable[[], ContextManager[None]],
    ) -> None:
        """`forward` is the model's own, compiled. `unwatched` surrounds other compiled work in the model's methods."""
        self._given, self.forward, self.unwatched = program, forward, unwatched
        self.has_callbacks = True
        """See `Decoder`."""

    def encode(self, inputs: Mapping[str, Any]) -> dict[str, Any]:
        """The encoder's results."""
        keywords = {ENTRY: ENCODE, **inputs}
        results: dict[str, Any] = self._program(lambda: keywords).call((), keywords)
        return results

    def start(self, tokens: Tokens, memory: Memory, past: Layers, length: int) -> Decoder:
        """A new generation, whose first tokens will be like these."""

        def first_call() -> dict[str, Any]:
            if memory:
                return {ENTRY: PROJECT, "states": memory["states"]}
            layers = empty_layers(steps, read_source(self._given.model), (), tokens, {}, None)
            return {ENTRY: DECODE, **KeyValueCache(layers, 1, 0, {}).example(Sizes(1, 1, _TIMED_CAPACITY), tokens)}

        decoder = Decoder(self._program(first_call), steps, tokens, memory, past, length)
        decoder.has_callbacks = self.has_callbacks
        return decoder

    def falls_back(self, error: Exception) -> bool:
        """Whether the config answers this error with the model's own cache and its forward. If so, it warns."""
        refusal = as_refusal(error) if isinstance(self._given, Fallback) and isinstance(error, HalError) else None
        if refusal is None or isinstance(refusal, InputError):
            return False
        message = (
            f"generate() runs the model's forward with its own cache, and compiles each new shape: {refusal.message}"
        )
        warnings.warn(HalWarning(message, code="recompiling", help="keep to a few lengths"), stacklevel=2)
        return True

    def _program(self, first_call: Callable[[], Mapping[str, Any]]) -> Dispatcher:
        """The dispatcher that generates. With "auto", the backends are timed on the first call."""
        if isinstance(self._given, Trainable):
            return self._given.inference()
        whole = self._given.whole() if isinstance(self._given, Fallback) else self._given
        return (whole.chosen or whole.choose((), first_call())) if isinstance(whole, Chooser) else whole


def prepare_generation(compiled: nn.Module, processor: Any = None) -> None:
    """Compile what one prompt of any usual length needs."""
    model: Any = compiled.original
    for prompt in prompts_for(model, processor):
        _, arguments = example_arguments(prompt, model, 1)
        compile_generation(compiled, {**arguments, "max_new_tokens": 2, "do_sample": False, "num_return_sequences": 1})


def compile_generation(compiled: Any, arguments: Mapping[str, Any]) -> None:
    """Compile what `generate` needs for these arguments, by running it."""
    with graphs_in_pytorch():
        compiled.generate(**arguments)
