"""Picking a batch's tokens where its logits lie, so that only token ids reach the host."""

from __future__ import annotations

import functools
import math
import sys
from collections import Counter
from dataclasses import dataclass
from typing import Any, Iterator, Sequence

import torch
from torch import Tensor, nn

from hal.compiler.job import Job, Role, define_job
from hal.compiler.reference import Reference
from hal.contract.executable import Executable
from hal.dispatch.dispatcher import Dispatcher
from hal.frontend.calls import Call
from hal.frontend.entries import ENTRY, Entry
from hal.frontend.tensors import resized
from hal.jobs.generate.helpers import helper_for
from hal.jobs.generate.jobs import roles_by_argument
from hal.jobs.generate.sampling import GENERATED, IN_PROMPT, Sampling, pick, settings_matrix
from hal.jobs.generate.step import StepInputs
from hal.runtime.buffer import Buffer
from hal.runtime.variant import Variant
from hal.threads import on_threads
from hal.verify.trials import Trial, Verdict

_PICK = "pick"
_ROLES = {
    **dict.fromkeys(["logits", "matrix"], Role.RESIDENT),
    **dict.fromkeys(["tokens", "history", "bias"], Role.DONATED),
}
_TRIED = (
    Sampling(True, 0.7, top_k=50, top_p=0.9, repetition_penalty=1.3, frequency_penalty=0.5),
    Sampling(True, 0.5, min_p=0.05, presence_penalty=1.0),
    Sampling(repetition_penalty=2.0),
)
"""The rows that a compiled picker is verified on."""


@dataclass(eq=False)
class Row:
    """One sequence, as far as the host has read it."""

    sampling: Sampling
    ids: list[int]
    """The prompt, and then the generated tokens."""
    prompt_length: int

    @property
    def generated(self) -> int:
        """The number of generated tokens."""
        return len(self.ids) - self.prompt_length

    def suppressed(self) -> tuple[int, ...]:
        """The tokens that may not come next."""
        own = self.sampling
        return own.suppressed + (own.end_tokens if self.generated < own.min_new_tokens else ())

    def is_penalized(self) -> bool:
        """Whether any logit is changed before the pick."""
        own = self.sampling
        return bool(self.suppressed() or own.repetition_penalty != 1 or own.presence_penalty or own.frequency_penalty)

    def steps_alike(self) -> int:
        """For how many more tokens the same ones are suppressed."""
        missing = self.sampling.min_new_tokens - self.generated
        return missing if missing > 0 and self.sampling.end_tokens else sys.maxsize

    def fill(self, history: Tensor, bias: Tensor) -> None:
        """Write the tokens so far into zeroed vectors over the vocabulary."""
        counts, own, size = Counter(self.ids[self.prompt_length :]), self.sampling, len(bias)
        history[[token for token in self.ids[: self.prompt_length] if 0 <= token < size]] = IN_PROMPT
        history[list(counts)] = GENERATED
        bias[list(counts)] = bias.new_tensor(
            [-own.presence_penalty - n * own.frequency_penalty for n in counts.values()]
        )
        bias[[token for token in self.suppressed() if 0 <= token < size]] = -math.inf


class Picker:
    """Picks the rows' next tokens, for as many steps as each row's `steps_alike`."""

    def __init__(self, dispatcher: Dispatcher, rows: Sequence[Row], batch: int, vocabulary: int) -> None:
        """`batch` counts the rows of padding too."""
        self._dispatcher, self._rows, self._batch, self._vocabulary = dispatcher, rows, batch, vocabulary
        self.samples = any(row.sampling.do_sample for row in rows)
        self._penalized = [row.is_penalized() for row in rows]
        self.is_needed = self.samples or any(self._penalized)
        """If not, the step itself has picked the tokens."""
        self._matrix = Buffer(resized(settings_matrix([row.sampling for row in rows], vocabulary), (batch,)))
        self._penalties: list[Buffer] = []
        if any(self._penalized):
            history, bias = (torch.zeros(batch, vocabulary, dtype=dtype) for dtype in (torch.int32, torch.float32))
            for row, own_history, own_bias in zip(rows, history, bias):
                row.fill(own_history, own_bias)
            self._penalties = [Buffer(history), Buffer(bias)]

    def pick(self, step: Variant, inputs: StepInputs, noise: Tensor | None) -> None:
        """After a run of `step`: put the picked tokens into `inputs`, in the place of the likeliest ones."""
        noise = noise if noise is None else resized(noise, (self._batch,))
        if program := self.program(step, noise):
            # After a prefill, the buffer of input ids is as long as the chunk.
            ids = inputs.tokens.get("input_ids") if step.call.tensors[0].shape[1] == 1 else None
            inputs.tokens["input_ids"] = ids = ids or Buffer(torch.zeros(self._batch, 1, dtype=torch.int64))
            arguments = [inputs.logits, self._matrix, *([] if noise is None else [noise]), ids, *self._penalties]
            with self._dispatcher.turn():
                inputs.picked = program.run(arguments)[0]
            return
        in_place = inputs.logits.peek()
        logits = (inputs.logits.read() if in_place is None else in_place)[:, 0]
        picked, tokens = on_threads(1, self._pick_in_pytorch, logits, noise)
        inputs.picked, inputs.tokens["input_ids"] = Buffer(picked), Buffer(tokens)

    def is_compiled(self, step: Variant) -> bool:
        """Whether to compile `pick`. PyTorch is as quick where it can read the step's results in place."""
        can_peek = self._dispatcher.selection.device_name == "cpu" and type(step.executable).peek is not Executable.peek
        return not can_peek and step.shares_buffers_with(step)

    def program(self, step: Variant, noise: Tensor | None) -> Variant | None:
        """The compiled `pick` for such noise, if there is to be one, and it can take the step's buffers."""
        if not self.is_compiled(step):
            return None
        key = _PICK, self._batch, self._vocabulary, 0 if noise is None else noise.shape[1], bool(self._penalties)
        return helper_for(self._dispatcher, step, key, lambda: {ENTRY: _PICK, **_example(*key[1:], seed=0)})

    def _pick_in_pytorch(self, logits: Tensor, noise: Tensor | None) -> Sequence[Tensor]:
        """On a CPU, each row is picked by itself, and does only the work that its own settings need."""
        matrix, *penalties = (buffer.read().to(logits.device) for buffer in (self._matrix, *self._penalties))
        noise = noise if noise is None else noise.to(logits.device)
        parts = [(slice(None), self.samples, bool(penalties))]
        if logits.is_cpu:
            parts = [(slice(i, i + 1), row.sampling.do_sample, self._penalized[i]) for i, row in enumerate(self._rows)]
        results = []
        for rows, samples, is_penalized in parts:
            history, bias = [each[rows] for each in penalties] if is_penalized else (None, None)
            own_noise = noise[rows] if samples and noise is not None else None
            tokens = pick(logits[rows], matrix[rows], own_noise, history, bias)
            for whole, new in zip(penalties, tokens[2:]):
                whole[rows] = new
            results.append(tokens[:2])
        self._matrix, *self._penalties = map(Buffer, (matrix, *penalties))
        return [resized(torch.cat(column), (self._batch,)) for column in zip(*results)]


def _picked(model: nn.Module, logits: Tensor, matrix: Tensor, tokens: Tensor, **optional: Tensor) -> Sequence[Tensor]:
    return pick(logits[:, 0], matrix, *(optional.get(name) for name in ("noise", "history", "bias")))


def _example(batch: int, vocabulary: int, noise_width: int, has_penalties: bool, seed: int) -> dict[str, Tensor]:
    generator = torch.Generator().manual_seed(seed)
    random = functools.partial(torch.rand, generator=generator, dtype=torch.float32)
    rows = [_TRIED[(row + seed) % len(_TRIED)] for row in range(batch)]
    history = (random(batch, vocabulary) * 3).int()
    return {
        "logits": torch.randn(batch, 1, vocabulary, generator=generator, dtype=torch.float32) * 4,
        "matrix": settings_matrix(rows, vocabulary),
        **({"noise": random(batch, noise_width)} if noise_width else {}),
        "tokens": torch.zeros(batch, 1, dtype=torch.int64),
        **({"history": history, "bias": -random(batch, vocabulary)} if has_penalties else {}),
    }


def _pick_job(call: Call) -> Job:
    return Job(_trials, roles=roles_by_argument(call, _ROLES), resident_results=[0], hints={"generates": True})


def _trials(reference: Reference, variant: Variant) -> Iterator[Trial]:
    """The settings must be sensible ones, so the inputs are drawn as the example was."""
    given: Any = reference.call.arguments()[1]
    (batch, _, vocabulary), noise_width = given["logits"].shape, given["noise"].shape[1] if "noise" in given else 0

    def compare(offset: int, seed: int) -> Verdict:
        inputs = list(_example(batch, vocabulary, noise_width, "bias" in given, seed + offset).values())
        verifier = reference.verifier(reference.eager(inputs), inputs)
        return verifier.verify_results(variant.run_example(inputs))

    return (Trial(functools.partial(compare, offset)) for offset in range(len(_TRIED)))


define_job(_PICK, _pick_job, Entry(_picked))
