"""One step of generation: the functions that are compiled, and the arguments that a run of them takes."""

from __future__ import annotations

from typing import Any, Mapping, Protocol, Sequence

import torch
from torch import Tensor

from hal._torch.eager import tree_map
from hal._torch.tracing import assume
from hal.frontend.calls import Call
from hal.frontend.results import ResultSpec
from hal.frontend.tensors import blank, padded, plain, resized
from hal.jobs.generate.layout import Layout
from hal.jobs.generate.library import Layers, Library, Past, States, StepCache, Tokens, is_position, shape_of
from hal.jobs.generate.sampling import flagged
from hal.jobs.generate.sizes import Sizes
from hal.runtime.buffer import Buffer


def decode(
    library: Library,
    model: Any,
    cache: Layers,
    states: States | None = None,
    traits: Mapping[str, Any] | None = None,
    slots: Tensor | None = None,
    **rest: Any,
) -> tuple[dict[str, Any], Layers, States]:
    """The entry `DECODE`. The host sends it each token, and gets the logits back."""
    traits = traits or {}
    given = StepCache(Past(cache, states or {}), traits.get("windows", {}), slots, "right_aligned" in traits)
    outputs, past = library.decode(model, cache=given, **rest)
    return outputs, past.layers, past.states


def step(
    library: Library, model: Any, tokens: Tokens, mask: Tensor, start: Tensor, last: Tensor, logits: Tensor, **rest: Any
) -> tuple[Any, ...]:
    """The entry `STEP`. It picks the likeliest token, and leaves the next step's arguments on the device.

    The logits stay there too, in a donated buffer, for sampling or for the host to read.
    """
    for tensor in (start, logits):
        assume(tensor.shape[0] == mask.shape[0])
    outputs, layers, states = decode(library, model, tokens=tokens, mask=mask, start=start, last=last, **rest)
    logits = outputs.pop("logits").to(logits.dtype)
    picked, *following = after_step(tokens, mask, start, last, logits)
    # An output may be an input, such as the embeddings, whose buffer the step gives up.
    outputs = tree_map(lambda each: each.clone() if isinstance(each, Tensor) else each, outputs)
    return {"picked": picked, **outputs}, *following, layers, states, logits


def after_step(
    tokens: Tokens, mask: Tensor, start: Tensor, last: Tensor, logits: Tensor
) -> tuple[Tensor, Tokens, Tensor, Tensor]:
    """The likeliest tokens, as `flagged` gives them; and the tokens, mask and start with which to decode those."""
    peak, best = logits.max(-1)
    following = {name: tensor + 1 if is_position(name) else tensor.clone() for name, tensor in tokens.items()}
    if "input_ids" in tokens:
        following["input_ids"] = best.expand_as(tokens["input_ids"]).contiguous()
    start = start + last + 1
    is_next = torch.arange(mask.shape[1], device=mask.device) == start[:, None]
    return flagged(best, peak), following, mask.masked_fill(is_next, 1), start


class Program(Protocol):
    """A prefill or decode program, as a `Variant` has it."""

    call: Call
    results: ResultSpec

    def run(self, inputs: Sequence[Any]) -> list[Any]: ...


class StepInputs:
    """A step's arguments beside the cache, padded to its sizes. A run of `STEP` leaves the next step's in them."""

    def __init__(
        self,
        layout: Layout,
        sizes: Sizes,
        tokens: Tokens,
        mask: Tensor,
        starts: Sequence[int],
        slots: Sequence[int] | None = None,
        earlier: StepInputs | None = None,
    ) -> None:
        """The mask ends with each row's last token. `earlier` inputs hand on the buffers that need not be sent anew."""
        self._is_chained, self._count, rows = bool(layout.vocabulary), shape_of(tokens)[1], (sizes.batch,)
        self._batch, self._given_slots = sizes.batch, slots
        start = resized(mask.new_tensor(starts), rows) if self._is_chained else mask.new_tensor(starts[0])
        self.tokens = {name: Buffer(plain(resized(each, (*rows, sizes.tokens)))) for name, each in tokens.items()}
        self.mask, self.start = Buffer(padded(resized(mask, rows), (*rows, sizes.capacity))), Buffer(start)
        self.picked = Buffer(None)
        """After a run of `STEP`: the likeliest token of each row, as `flagged` gives it."""
        if earlier is None or earlier._batch != sizes.batch or earlier.logits.is_lost:
            earlier = None
        self.logits: Buffer = (
            earlier.logits if earlier else Buffer(blank((*rows, 1, layout.vocabulary), torch.float32, mask.device))
        )
        """After a run: the logits of each row's last token."""
        is_alike = earlier is not None and (earlier._count, earlier._given_slots) == (self._count, slots)
        self._last: Buffer = earlier._last if earlier and is_alike else Buffer(mask.new_tensor([self._count - 1]))
        self._slots: list[Buffer] = earlier._slots if earlier and is_alike else []
        if layout.has_slots and not self._slots:  # The batch's padding goes to the last row of the cache.
            chosen = range(sizes.batch) if slots is None else [*slots, *[sizes.rows - 1] * (sizes.batch - len(slots))]
            self._slots = [Buffer(mask.new_tensor(chosen))]

    def run(self, program: Program, buffers: Sequence[Buffer]) -> dict[str, Any]:
        """Run on the cache's buffers, and then those of any memory. Gives the further outputs, with their padding."""
        own = [*self.tokens.values(), self.mask, self.start, self._last]
        if self._is_chained:
            inputs: list[Any] = [*own, *buffers, *self._slots, self.logits]
        else:
            inputs = [*(buffer.read() for buffer in own), *buffers]
        results = program.run(inputs)
        count = len(results) - len(program.results.carried)
        for index in range(self._is_chained, count):
            results[index] = results[index].to(program.results.devices[index])
        if self._is_chained:
            self.picked = results[0]
        else:
            self.logits = Buffer(results[0])
        if count == 1:
            return {}
        outputs = program.results.unflatten(program.call._replace(tensors=inputs), results, {})[0]
        return {name: value for name, value in outputs.items() if name not in ("picked", "logits")}
