"""Finding a model's `Layout`, by a few small runs in eager. No table of architectures is needed."""

from __future__ import annotations

from dataclasses import replace
from typing import Any, Callable, Hashable, Sequence, TypeVar

import torch
from torch import Tensor

from hal.compiler.selection import Selection
from hal.dispatch.dispatcher import Dispatcher
from hal.errors import CompileError, HalError
from hal.frontend.context import current_context
from hal.frontend.eager import eager_failure
from hal.frontend.entries import ENTRY
from hal.frontend.isolation import PrivateRng, isolated
from hal.frontend.saved import SavedModel
from hal.frontend.snapshots import run_and_undo
from hal.frontend.source import Source
from hal.frontend.tensors import resized
from hal.jobs.generate.layout import Layout, without_rows
from hal.jobs.generate.library import (
    DECODE,
    STEP,
    Library,
    Memory,
    Past,
    StepCache,
    Tokens,
    is_position,
    map_layers,
    map_past,
    tensors_of,
)
from hal.stages import stage
from hal.verify.tolerance import TOLERANCES, coarsest, differs

T = TypeVar("T")

_MAY_NEED_ALIGNMENT = ("unsupported-cache", "export", "data-dependent")
_CAPACITY, _RING = 8, 4
_FAR = 2**16
"""A late position, for a model that states no limit."""


def find_layout(
    library: Library, source: Source, selection: Selection | None, tokens: Tokens, memory: Memory
) -> Layout:
    """The layout that an artifact was saved with; or else the one that suits the model and the backend, if any."""
    key = _key(tokens)
    if isinstance(source.model, SavedModel) and (saved := _saved_layouts(source.model)):
        suited = [layout for own_tokens, layout in saved if _key(own_tokens) == key] or [each for _, each in saved]
        return max(suited, key=lambda layout: (layout.vocabulary, layout.right_aligned, len(layout.windows)))
    if key not in source.shared:
        source.shared[key] = _probed(library, source, selection, tokens, memory)
    layout: Layout = source.shared[key]
    return layout


def with_working_layout(dispatcher: Dispatcher, layout: Layout, tokens: Tokens, compile: Callable[[Layout], T]) -> T:
    """Compile a decoder-only model's first steps. If that fails, try a right-aligned cache, and keep to it.

    No small run shows which models need one: GPT-Neo goes wrong only in a cache that is longer than its window.
    """
    try:
        return compile(layout)
    except CompileError as error:
        source, layers = dispatcher.variants.table.source, [*layout.likes.layers]
        is_plain = layers == [*range(len(layers))] and not (
            layout.is_recurrent or layout.windows or layout.right_aligned
        )
        if not (source.live and is_plain and error.code in _MAY_NEED_ALIGNMENT):
            raise
        refusal = error
    aligned = replace(layout, right_aligned=True, own_positions=False, has_slots=False)
    try:
        compiled = compile(aligned)
    except HalError:
        raise refusal from refusal.__cause__
    dispatcher.variants.table.source.shared[_key(tokens)] = aligned
    return compiled


def _key(tokens: Tokens) -> Hashable:
    """A model that is given no positions counts them by its cache, and so has another layout."""
    return Layout, current_context(), *filter(is_position, tokens)


def _saved_layouts(model: SavedModel) -> list[tuple[Tokens, Layout]]:
    calls = [saved.plan.example for saved in model.artifact.plans if saved.plan]
    steps = [call.arguments()[1] for call in calls if call.spec.entry in (STEP, DECODE)]
    return [(arguments["tokens"], Layout.of_call(arguments)) for arguments in steps]


def _probed(library: Library, source: Source, selection: Selection | None, tokens: Tokens, memory: Memory) -> Layout:
    first = {name: tensor[:1, :1] * (not is_position(name)) for name, tensor in tokens.items()}
    row, context = {name: tensor[:1] for name, tensor in memory.items()}, current_context()

    def probe(model: Any) -> Layout:
        logits, past, windows = library.first_forward(model, first, row)
        layout, prober = Layout(map_past(past, without_rows)), _Prober(library, model, first, past)
        if layout.is_recurrent:
            layout = replace(layout, takes_chunks=prober.takes_chunks())
        if selection is None or selection.plugin.backend.switches_slowly:
            return layout
        layout = replace(layout, vocabulary=logits.shape[-1])
        if memory:
            return layout
        windows = windows if windows and prober.step([0], windows) else {}
        has_slots = selection.plugin.backend.in_place_cache and (library.has_fused_attention(model) or not past.layers)
        return replace(layout, windows=windows, own_positions=prober.has_own_positions(windows), has_slots=has_slots)

    try:
        with isolated(), stage("eager"), PrivateRng(), context.applied(True), torch.no_grad():
            layout = run_and_undo(source.reference, probe)
    except HalError:
        raise
    except Exception as error:
        raise eager_failure(error, source.binder.bind((), {ENTRY: DECODE, **first})) from error
    layers = map_layers(layout.likes.layers, lambda like: like.to(dtype=selection.precision if selection else None))
    return replace(layout, likes=layout.likes._replace(layers=layers))


class _Prober:
    """Runs single steps on a small cache. `past` is the model's own cache for the one token in `tokens`."""

    def __init__(self, library: Library, model: Any, tokens: Tokens, past: Past) -> None:
        self._library, self._model, self._tokens, self._past = library, model, tokens, past
        self._dtype = coarsest(tensor.dtype for tensor in model.parameters())

    def takes_chunks(self) -> bool:
        """Whether the results for several tokens depend on each kind of state that came before them."""
        usual, kinds = self.step([1], count=2), {name.partition(".")[0] for name in self._past.states}
        changed = (self.step([1], count=2, changed_states=kind) for kind in kinds)
        return bool(usual) and all(each and not all(map(torch.equal, each, usual)) for each in changed)

    def has_own_positions(self, windows: dict[int, int]) -> bool:
        """Whether a row's logits stay the same when its neighbour moves to a late position."""
        far = max((self._library.max_positions(self._model) or _FAR) - _RING, 2)
        near, apart = self.step([1, 1], windows), self.step([1, far], windows)
        return bool(near and apart) and not differs(apart[0][0], near[0][0], TOLERANCES[self._dtype] / 4)

    def step(
        self, starts: Sequence[int], windows: dict[int, int] | None = None, count: int = 1, changed_states: str = ""
    ) -> list[Tensor]:
        """The logits and the new cache, with one row at each of these positions. Empty if the model fails on that."""
        rows, windows, generator = len(starts), windows or {}, torch.Generator().manual_seed(0)
        start = torch.tensor(starts, device=next(iter(self._tokens.values())).device)
        places = start[:, None] + torch.arange(count, device=start.device)

        def per_token(name: str, like: Tensor) -> Tensor:
            tensor = resized(like, (rows, count))
            return tensor + places.view(rows, count, *[1] * (like.dim() - 2)) if is_position(name) else tensor

        def noise(number: Any, like: Tensor) -> Tensor:
            size = _RING if number in windows else _CAPACITY
            return torch.randn(rows, like.shape[1], size, like.shape[3], generator=generator).to(like)

        layers = {number: tuple(noise(number, t) for t in tensors) for number, tensors in self._past.layers.items()}
        states = {
            name: resized(state, (rows,)) + (name.partition(".")[0] == changed_states)
            for name, state in self._past.states.items()
        }
        tokens = {name: per_token(name, like) for name, like in self._tokens.items()}
        mask = (torch.arange(_CAPACITY, device=start.device) <= places[:, -1:]).long()
        cache, last = StepCache(Past(layers, states), windows), start.new_tensor([count - 1])
        try:
            outputs, past = self._library.decode(self._model, tokens, mask, start, last, cache, {}, ())
        except Exception:  # The model cannot do this, and so is not asked to.
            return []
        return [outputs["logits"], *tensors_of(past.layers), *past.states.values()]
