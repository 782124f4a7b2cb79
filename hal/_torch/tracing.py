"""Private names of export and its tracers; and the patches that confine a trace to its own thread."""

from __future__ import annotations

import builtins
import linecache
import math
import re
from contextlib import ExitStack, contextmanager, nullcontext
from functools import lru_cache, partial
from types import SimpleNamespace
from typing import Any, Callable, ContextManager, Iterable, Iterator

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode
from torch.utils._python_dispatch import _pop_mode, _push_mode
from torch.utils._pytree import tree_map

from hal._torch.patches import by_thread, patch, targets, with_globals
from hal.errors import UnavailableError
from hal.stages import stage

OLDEST_FOR_GRAPHS = "2.6"
TRACER_LOGGERS = ("torch._subclasses.fake_tensor", "torch.fx.experimental", "torch.fx.experimental.symbolic_shapes")
CONTROL_FLOW: list[Any] = [target.original for target in targets("control flow") if hasattr(target.original, "py_impl")]
_CHOOSES_KERNEL = re.compile("attention|lstm|gru|rnn|batch_norm|instance_norm|grid_sampl|affine_grid|ctc_loss")
"""The names of the functions that may become a fused kernel, or a call of cuDNN or oneDNN."""


def is_tracing() -> bool:
    """Whether this thread's operators run on fake tensors."""
    keys = getattr(torch._C, "_TorchDispatchModeKey", None)
    return keys is not None and torch._C._get_dispatch_mode(keys.FAKE) is not None


def require_graphs(instead: str) -> None:
    """Raise if this torch is too old to trace with. `instead` is the other remedy that the error offers."""
    if torch.__version__ < OLDEST_FOR_GRAPHS:
        raise UnavailableError(
            f"graph capture needs torch {OLDEST_FOR_GRAPHS} or later, not {torch.__version__}",
            code="sdk-version",
            help=f"upgrade torch, or {instead}",
        )


def dispatch_keys() -> tuple[Any, Any]:
    """This thread's included dispatch keys, without the keys of Python modes; and its excluded keys."""
    included, keys = torch._C._dispatch_tls_local_include_set(), torch._C.DispatchKey
    for key in (keys.Python, keys.PythonTLSSnapshot):
        included = included - torch._C.DispatchKeySet(key)
    return included, torch._C._dispatch_tls_local_exclude_set()


@contextmanager
def outside_tracers(keys: tuple[Any, Any]) -> Iterator[None]:
    """Run operators on real tensors, at any point of a trace. `keys` are the `dispatch_keys` from before the trace."""
    native: Any = torch._C
    has_guard = torch.__version__ >= OLDEST_FOR_GRAPHS
    with ExitStack() as stack:
        if has_guard:  # Pushing the modes back sets keys too, so the keys are restored last.
            now = native._dispatch_tls_local_include_set(), native._dispatch_tls_local_exclude_set()
            stack.enter_context(native._ForceDispatchKeyGuard(*now))
        while native._len_torch_function_stack():
            stack.callback(native._push_on_torch_function_stack, native._pop_torch_function_stack())
        while native._len_torch_dispatch_stack():
            stack.callback(_push_mode, _pop_mode())
        if has_guard:  # Tracers also set keys, such as Meta and Functionalize.
            stack.enter_context(native._ForceDispatchKeyGuard(*keys))
        yield


def fake_tensors() -> tuple[Any, Any]:
    """The classes `FakeTensor` and `FakeTensorMode`."""
    from torch._subclasses.fake_tensor import FakeTensor, FakeTensorMode

    return FakeTensor, FakeTensorMode


def is_traced_without_value(tensor: Tensor) -> bool:
    """Whether the tensor is fake, and is not one of the small constants whose values the tracer follows."""
    if hasattr(type(tensor), "__tensor_flatten__"):  # Its attributes would each add a node to the graph.
        return all(is_traced_without_value(inner) for inner in vars(tensor).values() if isinstance(inner, Tensor))
    return type(tensor) is fake_tensors()[0] and vars(tensor).get("constant") is None


class Placeholder(Tensor):
    """Passes for a tensor in Python, but has neither a shape nor values. Any operator raises on it."""

    device: Any = None
    """A plain attribute, so that no `TorchFunctionMode` sees the read, just as for a fake tensor."""
    number: int
    traced: Tensor | None = None
    __torch_function__ = torch._C._disabled_torch_function_impl  # type: ignore[assignment]

    def __new__(cls, number: int, device: torch.device) -> Placeholder:
        made: Placeholder = Tensor._make_wrapper_subclass(cls, (0,))
        made.number, made.device = number, device
        return made

    @classmethod
    def __torch_dispatch__(cls, op: Any, *rest: Any, **more: Any) -> Any:  # type: ignore[override]
        raise TypeError(f"{op} was given a placeholder")


def assume(condition: Any) -> None:
    """Tell the tracer a fact about symbolic sizes."""
    torch._check(condition)


def expression_of(number: Any, as_made: bool = False) -> Any:
    """A symbolic number's sympy expression: with what the tracer has since learnt of its symbols, or `as_made`."""
    return number.node._expr if as_made else number.node.expr


def size_hint(size: Any) -> int:
    """A size's value in the example; 0 if it depends on values."""
    return size if isinstance(size, int) else int(size.node.hint or 0)


def as_python(expression: Any) -> str:
    """A sympy expression of the tracer's as Python source."""
    from torch.utils._sympy.printers import PythonPrinter

    return str(PythonPrinter().doprint(expression))


def watch_size_guards(size: Any, note: Callable[[Any], None]) -> Callable[[Any], Any]:
    """Have `note` called with each condition on sizes that the tracer comes to rely on, as a sympy expression.

    Returns a function that brings such an expression up to date.
    """

    class Watched(list):  # type: ignore[type-arg]
        def append(self, guard: Any) -> None:
            note(guard.expr)
            super().append(guard)

    environment = size.node.shape_env
    environment.guards = Watched(environment.guards)
    replace: Callable[[Any], Any] = environment.replace
    return replace


def size_conditions(sizes: Iterable[Any]) -> tuple[list[Any], list[Any]]:
    """All that restricts these symbolic sizes, as sympy expressions, read from the tracer's own records.

    The first list has its guards, and its deferred assertions that depend on no tensor's values. The second has the
    bounds of its symbols' ranges, apart from the lower bound of 2 that every size starts with.
    """
    conditions, bounds = [], []
    for environment in dict.fromkeys(size.node.shape_env for size in sizes):
        conditions += [each.expr for each in (*environment.guards, *environment.deferred_runtime_asserts.get(None, ()))]
        for symbol, limits in environment.var_to_range.items():
            if limits.lower.is_Integer and limits.lower > 2:
                bounds.append(symbol >= limits.lower)
            if limits.upper.is_Integer:
                bounds.append(symbol <= limits.upper)
    return conditions, bounds


@contextmanager
def leaving_no_caches() -> Iterator[None]:
    """Remove the fake results and generated source that tracing caches for good: 250 kB for each new shape."""
    results = getattr(fake_tensors()[1], "cache", {})
    sources = getattr(getattr(torch.fx.graph_module, "_loader", None), "eval_cache", {})
    known_results, known_sources = set(results), set(sources)
    try:
        yield
    finally:
        for key in results.keys() - known_results:
            results.pop(key, None)
        for name in sources.keys() - known_sources:
            sources.pop(name, None)
            linecache.cache.pop(name, None)


@contextmanager
def export_stage(inputs: Iterable[Tensor], symbolic: bool) -> Iterator[None]:
    """The stage "export", under patches that spare the tracer needless work: most of the time of a small export."""
    with stage("export"), ExitStack() as stack:
        stack.enter_context(patch("operator list", lambda target: lru_cache(target.original)))
        if all(tensor.is_cpu for tensor in inputs):
            stack.enter_context(patch("operator overrides", lambda target: _for_few_devices(target.original)))
        if symbolic:
            stack.enter_context(patch("tensor metadata", lambda _: lambda *args, **kwargs: None))
        yield


def _for_few_devices(override: Any) -> Any:
    """A copy of export's context manager, with shorter lists of dispatch keys."""
    if (function := getattr(override, "__wrapped__", None)) is None:
        return override
    lists = {name: keys for name, keys in function.__globals__.items() if name.endswith("BACKEND_KEYS_TO_OVERRIDE")}
    few = {name: [key for key in keys if key.name.endswith(("CPU", "CUDA", "Meta"))] for name, keys in lists.items()}
    return contextmanager(with_globals(function, **few))


def unwrap_in_control_flow(cls: type, unwrap: Callable[[Any], Any]) -> None:
    """Have torch.cond and the loop operators accept the wrapper subclass `cls`, by passing it through `unwrap`."""
    for op in CONTROL_FLOW:
        from torch._subclasses.functional_tensor import FunctionalTensor

        op.py_impl(cls)(lambda *args, op=op, **kwargs: op(*tree_map(unwrap, args), **kwargs))
        # torch 2.16 asks each argument's class in turn while it exports, and raises at the first that has no rule.
        op.python_key_table.setdefault(FunctionalTensor, lambda *args, **kwargs: NotImplemented)


def stop_caching_results(traced: Any) -> None:
    """Switch off the cache of operator results in this fake tensor's mode."""
    traced.fake_mode.cache_enabled = False


def filter_stack_traces(choose_frames: Callable[[Any], Any]) -> None:
    """Set how the running tracer chooses a node's stack frames. By itself it keeps only functions named forward."""
    from torch.fx.experimental.proxy_tensor import get_proxy_mode

    if (mode := get_proxy_mode()) is not None:
        vars(mode.tracer)["_filter_traceback_frames"] = choose_frames


def _without_libraries() -> Any:
    """The context manager with which export switches off oneDNN, NNPACK and cuDNN, so that layers decompose."""
    from torch.export._trace import _ignore_backend_decomps

    return _ignore_backend_decomps()


@contextmanager
def confined_tracer() -> Iterator[None]:
    """While this thread traces, other threads run modules, `max`, `min` and `torch.compile`'s results as usual.

    By themselves, torch's tracers patch Python and set flags for the whole process.
    """
    flags = patch("tracing flags", lambda target: target.original, in_other_threads=lambda: False)
    methods = patch("fx patcher", lambda target: partial(_patch_method, target.original))
    functions = patch("builtins patcher", lambda target: partial(_override_builtins, target.original))
    with flags, methods, functions, patch("rng patcher", lambda target: partial(_mock, target.original)):
        yield


def _patch_method(patch_method: Any, patcher: Any, cls: type, name: str, method: Any, deduplicate: bool = True) -> None:
    """torch.fx replaces `Module.__call__` and `__getattr__`, and would record other threads' modules too."""
    patch_method(patcher, cls, name, by_thread(method, getattr(cls, name)), deduplicate)


def _override_builtins(override: Any) -> ContextManager[None]:
    """Export replaces `max`, `min` and `math.pow`. Running its code on copies of their modules shows with what."""
    copies = {module.__name__: SimpleNamespace(**vars(module)) for module in (builtins, math)}
    with contextmanager(with_globals(override.__wrapped__, **copies))():
        replaced = {name: dict(vars(copy)) for name, copy in copies.items()}
    return patch("builtins", lambda target: replaced[target.owner.__name__][target.name])


def _mock(mock_patch: Callable[..., Any], name: str, *args: Any, **kwargs: Any) -> Any:
    """AOT autograd switches off `torch.cuda.set_rng_state` with `unittest.mock.patch`."""
    if name == "torch.cuda.set_rng_state":
        return patch("cuda seeding", lambda target: args[0] if target.name == "set_rng_state" else target.original)
    return mock_patch(name, *args, **kwargs)


@contextmanager
def confined_library_switches() -> Iterator[None]:
    """For an export on the CPU, which would switch off oneDNN, NNPACK and cuDNN for every thread until it ends.

    Only two functions read those switches for CPU tensors, so the switches are off just while one of them runs.
    """
    switch_off = _without_libraries()  # torch's own, from before the patch. As a decorator, it can be used again.
    with patch("library switch", lambda _: nullcontext), patch("kernel choosers", lambda t: switch_off(t.original)):
        yield


class PlainKernels(TorchFunctionMode):
    """Has layers decompose into ATen, and not into fused attention or calls of cuDNN and oneDNN.

    All threads share PyTorch's switches for those libraries, so the switches are off only during such a layer's call.
    """

    def __torch_function__(self, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if not _CHOOSES_KERNEL.search(getattr(function, "__name__", "")):
            return function(*args, **(kwargs or {}))
        from torch.nn.attention import SDPBackend, sdpa_kernel

        with sdpa_kernel(SDPBackend.MATH), _without_libraries():
            return function(*args, **(kwargs or {}))
