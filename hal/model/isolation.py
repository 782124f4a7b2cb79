"""Running the model for hal's own ends without the caller noticing."""

from __future__ import annotations

import random
from contextlib import ExitStack, contextmanager, nullcontext
from typing import Any, Callable, Iterator, TypeVar

import numpy
import torch

T = TypeVar("T")


def random_state() -> Any:
    """The global generators' states, as a comparable value."""
    kind, keys, *rest = numpy.random.get_state()
    generators = [torch.get_rng_state(), *(torch.cuda.get_rng_state(device) for device in _gpus_in_use())]
    return (
        random.getstate(),
        (kind, numpy.array(keys).tobytes(), *rest),
        [g.numpy().tobytes() for g in generators],
    )


def reseed(seed: int, in_torch: bool) -> None:
    """Seed Python's and NumPy's generators, and torch's too if `in_torch`. Use it inside `same_random_state`."""
    random.seed(seed)
    numpy.random.seed(seed)
    if in_torch:
        for generator in (torch.default_generator, *(torch.cuda.default_generators[gpu] for gpu in _gpus_in_use())):
            generator.manual_seed(seed)


@contextmanager
def same_random_state() -> Iterator[None]:
    """Put the global generators back afterwards."""
    python_state, numpy_state = random.getstate(), numpy.random.get_state()
    try:
        with torch.random.fork_rng(_gpus_in_use()):
            yield
    finally:
        random.setstate(python_state)
        numpy.random.set_state(numpy_state)


@contextmanager
def isolated() -> Iterator[None]:
    """No gradients, no autocast or inference mode from the caller, and no trace left in the generators."""
    with ExitStack() as stack:
        stack.enter_context(same_random_state())
        stack.enter_context(torch.inference_mode(False))
        stack.enter_context(torch.no_grad())
        stack.enter_context(torch.autocast("cpu", enabled=False))
        if torch.is_autocast_enabled():
            stack.enter_context(torch.autocast("cuda", enabled=False))
        attention = getattr(torch.backends, "mha", None)
        if attention is not None:
            # The fused path of nn.TransformerEncoder zeroes padded positions; the model's own code does not.
            stack.callback(attention.set_fastpath_enabled, attention.get_fastpath_enabled())
            attention.set_fastpath_enabled(False)
        yield


def _gpus_in_use() -> list[int]:
    return list(range(torch.cuda.device_count())) if torch.cuda.is_initialized() else []


def with_mode(mode: Any, action: Callable[[Any], T]) -> T:
    """Run `action(mode)`; or with no mode, if the model uses Dynamo, as torch.cond does, and it cannot bear one."""
    try:
        return action(mode)
    except Exception as error:
        if not type(error).__module__.startswith("torch._dynamo"):
            raise
    return action(nullcontext())
