"""What transformers' `generate` needs of a compiled model."""

from __future__ import annotations

from contextvars import ContextVar
from typing import Any, Callable, ContextManager, Mapping

from torch import Tensor

from hal.compiler.targets.cross_compiling import graphs_in_pytorch
from hal.dispatch.dispatcher import Dispatcher
from hal.errors import HalError, HalWarning, InputError
from hal.frontend.entries import ENTRY
from hal.frontend.examples import example_arguments
from hal.frontend.saved import read_source
from hal.integrations.transformers import steps
from hal.integrations.transformers.inputs import prompts_for
from hal.integrations.transformers.wrappers import unwrapped
from hal.jobs.auto import Chooser
from hal.jobs.generate.decoder import Decoder
from hal.jobs.generate.entries import define_jobs
from hal.jobs.generate.library import PROJECT, Memory, Past, Tokens
from hal.jobs.generate.probing import find_layout
from hal.jobs.generate.programs import remembering_refusal
from hal.jobs.generate.sizes import Sizes
from hal.jobs.partial.refusals import as_refusal
from hal.jobs.partial.router import Fallback, Whole
from hal.jobs.train.router import Trainable

PRECOMPILING = ContextVar("precompiling", default=False)
"""Whether `generate` runs only to compile. It then compiles for its greatest length, and stops after a few tokens."""
_TIMED_CAPACITY = 32

define_jobs(steps)


class CompiledSteps:
    """A compiled model's programs for generation, whichever router takes that model's calls."""

    def __init__(
        self,
        program: Whole | Fallback | Trainable,
        forward: Callable[..., Any],
        unwatched: Callable[[], ContextManager[None]],
    ) -> None:
        """`forward` is the model's own, compiled. `unwatched` surrounds other compiled work in the model's methods."""
        self._given, self.forward, self.unwatched = program, forward, unwatched
        self.has_callbacks = True
        """See `Programs`."""

    def call(self, entry: str, inputs: Mapping[str, Any]) -> Any:
        """The results of an entry that runs once for each prompt, such as the encoder."""
        keywords = {ENTRY: entry, **inputs}
        dispatcher = self._dispatcher(lambda: keywords)
        with remembering_refusal(dispatcher, dispatcher.variants.table.source.binder.bind((), keywords).signature):
            return dispatcher.call((), keywords)

    def start(self, tokens: Tokens, memory: Memory, past: Past, length: int, keeps_every_token: bool) -> Decoder:
        """A new generation, whose first tokens will be like these."""
        decoder = Decoder(self.dispatcher_for(tokens, memory), steps, tokens, memory, past, length, keeps_every_token)
        decoder.programs.has_callbacks = self.has_callbacks
        return decoder

    def dispatcher_for(self, tokens: Tokens, memory: Memory) -> Dispatcher:
        """The dispatcher that generates from such tokens."""

        def first_call() -> dict[str, Any]:
            if memory:
                return {ENTRY: PROJECT, "states": memory["states"]}
            layout = find_layout(steps, read_source(self._given.model), None, tokens, {})
            return layout.example(Sizes(1, 1, _TIMED_CAPACITY), tokens, {})

        return self._dispatcher(first_call)

    def falls_back(self, error: Exception, part: str | None = None) -> bool:
        """Whether the config answers this error by running a `part` of the model, or all of it, in PyTorch.

        If so, it warns.
        """
        refusal = as_refusal(error) if isinstance(error, HalError) else None
        if not isinstance(self._given, Fallback) or refusal is None or isinstance(refusal, InputError):
            return False
        message = f"generate() runs {part or 'the model, with its own cache,'} in PyTorch: {refusal.message}"
        warning = HalWarning(message, code="fallback", help="report this model to hal's authors")
        current = self._given.current
        dispatcher = current.chosen if isinstance(current, Chooser) else current
        if part and isinstance(dispatcher, Dispatcher):
            dispatcher.change(lambda variants: variants.notify([warning]))
        else:
            self._given.report_uncompiled(refusal.message, warning)
        return True

    def _dispatcher(self, first_call: Callable[[], Mapping[str, Any]]) -> Dispatcher:
        """With "auto", the backends are timed on the first call."""
        if isinstance(self._given, Trainable):
            return self._given.inference()
        whole = self._given.whole() if isinstance(self._given, Fallback) else self._given
        return (whole.chosen or whole.choose((), first_call())) if isinstance(whole, Chooser) else whole


def prepare_generation(compiled: Any, processor: Any = None) -> None:
    """Compile what one prompt of any usual length needs."""
    model = unwrapped(compiled.original)
    for prompt in prompts_for(model, processor):
        _, arguments = example_arguments(prompt, model, 1)
        compile_generation(compiled, {**arguments, "max_new_tokens": 2, "do_sample": False, "num_return_sequences": 1})


def compile_generation(compiled: Any, arguments: Mapping[str, Any]) -> None:
    """Compile what `generate` needs for these arguments, for fewer of their prompts, and for shorter texts."""
    tensors = {name: value for name, value in arguments.items() if isinstance(value, Tensor) and value.dim()}
    rows = {len(tensor) for tensor in tensors.values()}
    token = PRECOMPILING.set(True)
    try:
        with graphs_in_pytorch():
            for count in range(1, min(rows)) if len(rows) == 1 else ():
                compiled.generate(**{**arguments, **{name: tensor[:count] for name, tensor in tensors.items()}})
            compiled.generate(**arguments)
    finally:
        PRECOMPILING.reset(token)
