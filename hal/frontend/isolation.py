"""Running a model for hal's own purposes, with no effect on the caller's state or on other threads."""

from __future__ import annotations

import gc
import random
import threading
from contextlib import ExitStack, contextmanager, nullcontext
from functools import partial
from typing import Any, Callable, ContextManager, Iterator, Sequence

import numpy
import torch

from hal._torch.autograd import without_saved_tensor_hooks
from hal._torch.dynamo import constant_for_dynamo
from hal._torch.eager import OperatorMode, arguments_of, run_kernel, set_grad_enabled
from hal._torch.patches import patch, patched, targets, this_thread, with_globals
from hal._torch.tracing import dispatch_keys, is_tracing, outside_tracers
from hal.frontend.context import without_autocast
from hal.frontend.locking import compile_lock
from hal.stages import interruptible
from hal.toolchain.precision import without_tf32

_own = threading.local()
"""Inside `isolated`: this thread's generators, its count of host draws, and whether attention may be fused."""
_GC_THRESHOLD = 50_000
GLOBAL_GENERATORS = (random.random.__self__, numpy.random.rand.__self__)  # type: ignore[attr-defined]
"""The global random generators of Python and of NumPy. These two are called the host's."""
_EXTREME_WORDS = {"lowest": [0, 1], "highest": [0x12DD9BB3] * 2}
"""The states of a Mersenne Twister that give a number just above 0, and just below 1."""
_FILLS = ("bernoulli_", "normal_", "uniform_", "exponential_")
_aten = torch.ops.aten
_AS_FILL = {
    _aten.bernoulli.p: _aten.bernoulli_.float,
    _aten.normal_functional.default: _aten.normal_.default,
    _aten.uniform.default: _aten.uniform_.default,
    _aten.exponential.default: _aten.exponential_.default,
}


@contextmanager
def isolated() -> Iterator[None]:
    """Hold the compile lock, with gradients, autocast and inference mode off, and with private random generators."""
    with compile_lock(), ExitStack() as stack:
        had_gradients = torch.is_grad_enabled()
        for manager in (torch.inference_mode(False), torch.no_grad(), without_autocast()):
            stack.enter_context(manager)
        if not is_isolated():
            states = [_random_states()] if threading.active_count() == 1 else []
            outside = partial(_outside, dispatch_keys(), had_gradients, states)
            stack.enter_context(interruptible(outside))
            stack.enter_context(without_saved_tensor_hooks())
            if torch.cuda.is_initialized():
                stack.enter_context(without_tf32())
            _isolate_globals(stack, states)
        yield


@contextmanager
def _outside(keys: tuple[Any, Any], has_gradients: bool, states: list[Any]) -> Iterator[None]:
    """For a signal handler: this thread steps out of `isolated`, and out of any tracer that runs in it.

    The handler finds the global generators in the caller's `states`, if those were saved, and may change them.
    """
    if this_thread.signal_handlers and not is_isolated():  # A second signal has come during a handler.
        yield
        return
    with outside_tracers(keys), ExitStack() as stack:
        stack.callback(set_grad_enabled, torch.is_grad_enabled())
        set_grad_enabled(has_gradients)
        stack.enter_context(patched(this_thread, "signal_handlers", this_thread.signal_handlers + 1))
        stack.callback(vars(_own).update, dict(vars(_own)))
        vars(_own).clear()
        if states:
            stack.callback(_set_random_states, _random_states())
            _set_random_states(states[0])
        try:
            yield
        finally:
            states[:] = [_random_states()] if states else []


def _random_states() -> tuple[Any, Any, Any]:
    python, array = GLOBAL_GENERATORS
    return torch.default_generator.get_state(), python.getstate(), array.get_state()


def _set_random_states(states: tuple[Any, Any, Any]) -> None:
    python, array = GLOBAL_GENERATORS
    torch.default_generator.set_state(states[0])
    python.setstate(states[1])
    array.set_state(states[2])


def _isolate_globals(stack: ExitStack, states: list[Any]) -> None:
    """Give this thread private generators. Saving and restoring the global ones would repeat other threads' numbers.

    So there are `states` to restore only if no other thread runs. They cover code that gets past the patches.
    """
    if states:
        stack.callback(states.clear)
        stack.callback(lambda: _set_random_states(states[0]))
    # Tracing makes so many objects that the usual threshold has the collector walk all of torch again and again.
    if 0 < gc.get_threshold()[0] < _GC_THRESHOLD:
        stack.callback(gc.set_threshold, *gc.get_threshold())
        gc.set_threshold(_GC_THRESHOLD)
    stack.callback(vars(_own).clear)
    python, array = random.Random(0), numpy.random.RandomState(0)
    vars(_own).update(active=True, generators={}, host_generators=(python, array), host_draws=0, fuses=False)
    stack.enter_context(patch("python random", lambda target: partial(_draw_on_host, getattr(python, target.name))))
    stack.enter_context(patch("numpy random", lambda target: partial(_draw_on_host, getattr(array, target.name))))
    stack.enter_context(patch("cpu seeding", lambda target: partial(_on_own_generator, target.original)))
    stack.enter_context(patch("cuda seeding", lambda _: lambda *args, **kwargs: None))
    stack.enter_context(patch("fused attention", lambda _: lambda: _own.fuses))
    for target in targets("fused attention"):
        constant_for_dynamo(target.original)


def _draw_on_host(draw: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    _own.host_draws += 1
    return draw(*args, **kwargs)


def _on_own_generator(function: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    return with_globals(function, default_generator=own_generator())(*args, **kwargs)


class PrivateRng(OperatorMode):
    """Inside `isolated`, makes operators draw from this thread's generators. `drew` says whether any operator did."""

    drew = False

    def call(self, op: Any, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
        if torch.Tag.nondeterministic_seeded not in getattr(op, "tags", ()) or is_tracing():
            return op(*args, **kwargs)
        given = {name: value for name, value, _ in arguments_of(op, args, kwargs)}
        if op is _aten.native_dropout.default and given["train"] is not False and 0 < given["p"] < 1:
            blank = torch.empty_like(args[0], dtype=torch.bool)  # A GPU's own kernel takes no generator.
            kept = self.call(_aten.bernoulli_.float, (blank, 1 - given["p"]), {})
            return args[0] * kept / (1 - given["p"]), kept
        if op is _aten.bernoulli.default:
            return self.call(_aten.bernoulli_.Tensor, (torch.empty_like(args[0]), *args), kwargs)
        if op in _AS_FILL:  # A graph's functional form must draw the same numbers as eager's in-place form.
            return self.call(_AS_FILL[op], (torch.empty_like(args[0]), *args[1:]), kwargs)
        if "generator" not in given:
            return run_kernel(op, args, kwargs, self)
        if given["generator"] is None:
            self.drew = True
            device = next((v.device for v in args if isinstance(v, torch.Tensor)), given.get("device") or "cpu")
            kwargs = {**kwargs, "generator": own_generator(str(device))}
            if op.overloadpacket.__name__ in _FILLS and not args[0].is_complex():
                # So that runs in other precisions, or with other strides, draw the same numbers.
                blank = torch.empty(args[0].shape, dtype=torch.float32, device=device)
                return args[0].copy_(op(blank, *args[1:], **kwargs))
        return op(*args, **kwargs)


def private_rng(enabled: bool) -> ContextManager[Any]:
    """`PrivateRng` if `enabled`, and otherwise nothing, since the mode slows every operator."""
    return PrivateRng() if enabled else nullcontext()


def is_isolated() -> bool:
    """Whether this thread is inside `isolated`."""
    return bool(getattr(_own, "active", False))


def own_generator(device: str = "cpu") -> torch.Generator:
    """Inside `isolated`, the private generator that replaces a device's default generator."""
    generators: dict[str, torch.Generator] = _own.generators
    return generators.get(device) or generators.setdefault(device, torch.Generator(device).manual_seed(0))


def reseed(seed: int) -> None:
    """Inside `isolated`, seed this thread's generators: torch's, Python's and NumPy's."""
    for generator in _own.generators.values():
        generator.manual_seed(seed)
    reseed_host(seed)


def reseed_host(seed: int | str) -> None:
    """Seed only Python's and NumPy's generators. After "lowest" or "highest", 300 numbers are at that extreme."""
    python, array = _own.host_generators
    python.seed(seed)
    version, state, _ = python.getstate()
    if isinstance(seed, str):
        state = (*_EXTREME_WORDS[seed] * 300, *state[600:-1], 0)  # The last is the position of the next word.
        python.setstate((version, state, None))
    array.set_state(("MT19937", numpy.array(state[:-1], "uint32"), state[-1]))


def fused_attention() -> ContextManager[None]:
    """Inside `isolated`, let torch.nn's transformer layers take their fast paths, as they do for the caller."""
    return patched(_own, "fuses", True)


def generator_states() -> list[bytes]:
    """Inside `isolated`, the state of each of this thread's torch generators."""
    return [bytes(generator.get_state().tolist()) for generator in _own.generators.values()]


def global_generator_states() -> Any:
    """The states of `GLOBAL_GENERATORS`, in a form that `==` can compare."""
    python, array = GLOBAL_GENERATORS
    _, words, *rest = array.get_state()
    return python.getstate(), words.tobytes(), rest


def host_draws() -> int:
    """Inside `isolated`, how often this thread has called Python's or NumPy's random functions."""
    return int(_own.host_draws)
