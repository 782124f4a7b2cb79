"""Every change that hal makes to torch, NumPy or Python itself: one table, and the functions that apply its rows.

A caller names a row and supplies the replacement, so the code that needs a patch stays beside its reason.
"""

from __future__ import annotations

import builtins
import enum
import functools
import importlib
import inspect
import random
import threading
from contextlib import ExitStack, contextmanager
from types import FunctionType
from typing import Any, Callable, Iterable, Iterator, NamedTuple

import numpy


class How(enum.Enum):
    """The way in which a row is applied."""

    WRAPPER = "A function is replaced by one that calls the replacement in this thread, and the original in any other."
    CODE = "The same, but by swapping the function's code: callers have imported it by name, or know it by identity."
    SHARED = "Every thread gets the replacement, which must itself act as the original does for other threads."
    HOOK = "Nothing is replaced: the target is the place where torch takes a global hook."


class Patch(NamedTuple):
    """A row. `targets` reads "module:name,Class.name module:name"; a "?" marks a name that some torch releases lack.

    With no module, the caller supplies the classes or the Python modules to patch.
    """

    when: str
    targets: str
    why: str
    how: How = How.WRAPPER
    only_saves_time: bool = False
    """If so, a target that is gone is skipped. Otherwise that is an error, unless it has a "?"."""


def _draws(module: Any, generator: type) -> str:
    return f"{module.__name__}:{','.join(sorted(set(module.__all__).intersection(dir(generator))))}"


PATCHES = {
    "python random": Patch("isolated", _draws(random, random.Random), "Draw from a private generator"),
    "numpy random": Patch("isolated", _draws(numpy.random, numpy.random.RandomState), "Draw from a private generator"),
    "cpu seeding": Patch(
        "isolated",
        "torch.random:manual_seed,_manual_seed_impl?,seed,initial_seed,get_rng_state,set_rng_state",
        "Seed, save and restore a private generator",
        How.CODE,
    ),
    "cuda seeding": Patch("isolated", "torch.cuda:set_rng_state,manual_seed_all", "Leave the GPU's generator alone"),
    "fused attention": Patch("isolated", "torch.backends.mha:get_fastpath_enabled?", "Traces take the unfused path"),
    "module reads": Patch("eager run", "torch.nn:Module.__getattribute__", "Find what to guard", How.SHARED),
    "object reads": Patch("eager run", ":__getattribute__,__setattr__", "Find the fields to guard", How.SHARED),
    "numpy conversions": Patch(
        "counting arithmetic", "torch:Tensor.numpy numpy:asarray,array,ascontiguousarray", "Follow tensors into NumPy"
    ),
    "checkpointing": Patch(
        "training's runs and traces",
        "torch.utils.checkpoint:CheckpointFunction.apply,_checkpoint_without_reentrant_generator",
        "A checkpoint would draw its random numbers twice",
    ),
    "tracing flags": Patch(
        "trace",
        "torch.compiler:is_compiling,is_exporting? torch.fx._symbolic_trace:is_fx_tracing,is_fx_symbolic_tracing?",
        "The tracer sets the flags behind these queries for every thread",
        How.CODE,
    ),
    "fx patcher": Patch("trace", "torch.fx._symbolic_trace:_Patcher.patch_method", "Confine fx's patches of nn.Module"),
    "builtins patcher": Patch("trace", "torch.export._trace:_override_builtin_ops?", "Confine the next row"),
    "builtins": Patch("trace", "builtins:max,min math:pow", "Export's versions, which take symbolic sizes"),
    "rng patcher": Patch("trace", "torch._functorch.aot_autograd:patch?", "Confine AOT's patch of set_rng_state"),
    "library switch": Patch(
        "export on the CPU", "torch.export._trace:_ignore_backend_decomps", "Export turns oneDNN off for all threads"
    ),
    "kernel choosers": Patch(
        "export on the CPU",
        "torch._C:_select_conv_backend torch._decomp.decompositions:select_one_layer_lstm_function",
        "Turn oneDNN off only while a trace chooses a kernel",
    ),
    "stderr": Patch("trace", "sys:stderr", "A failed trace prints its partial graph", How.SHARED),
    "symbolic truth": Patch("trace", "torch:SymBool.__bool__", "Follow an assertion on `.item()`"),
    "symbolic repr": Patch("symbolic trace", "torch:SymInt.__repr__", "A model may branch on the text of a size"),
    "symbolic len": Patch("symbolic trace", ":len,isinstance", "In the model's files, treat a symbolic size as an int"),
    "module to": Patch("trace", "torch.nn:Module.to", "`to` fails on fake tensors, even where nothing moves"),
    "causal mask": Patch("trace", "torch.nn.modules.transformer:_detect_is_causal_mask", "Branches on values"),
    "definiteness": Patch("trace", "torch.distributions.constraints:_PositiveDefinite.check", "Branches on values"),
    "batch norm": Patch("joint trace", "torch.nn.modules.batchnorm:_BatchNorm.forward", "Reads a count as a float"),
    "operator list": Patch(
        "trace", "torch._export.utils:_materialize_cpp_cia_ops", "Runs for each namespace", only_saves_time=True
    ),
    "operator overrides": Patch(
        "trace on the CPU",
        "torch.export.exported_program:_override_composite_implicit_decomp",
        "Overrides each composite operator for every kind of device",
        only_saves_time=True,
    ),
    "tensor metadata": Patch(
        "symbolic trace", "torch.fx.experimental.proxy_tensor:_extract_tensor_metadata", "Unused", only_saves_time=True
    ),
    "dynamo flag": Patch("Dynamo traces", "torch.compiler:_compile_session_context?", "Sets a flag for all threads"),
    "dynamo sizes": Patch(
        "Dynamo traces, under its own lock", "torch._dynamo.pgo:_CODE_STATE", "Keep sizes seen apart", How.SHARED
    ),
    "unpickling": Patch("loading an untrusted checkpoint", "torch:load", "Refuse pickled weights", How.SHARED),
    "resizing": Patch(
        "from the first watched weight on",
        "torch:UntypedStorage.resize_,Tensor.resize_,Tensor.resize_as_",
        "torch cannot resize a storage that is marked copy-on-write",
        How.SHARED,
    ),
    "control flow": Patch(
        "from import on",
        "torch:ops.higher_order.cond?,ops.higher_order.while_loop?,ops.higher_order.scan?,ops.higher_order.map_impl?",
        "Let branches and loops take int8 weights",
        How.HOOK,
    ),
    "optimizer steps": Patch(
        "from import on",
        "torch.optim.optimizer:register_optimizer_step_pre_hook,register_optimizer_step_post_hook",
        "Raise if a model that was compiled for inference is being trained",
        How.HOOK,
    ),
    "submodules": Patch(
        "from import on",
        "torch.nn.modules.module:register_module_module_registration_hook",
        "Notice `model.forward = hal.compile(model)`",
        How.HOOK,
    ),
}


class Target(NamedTuple):
    """An attribute to patch. A method's `original` takes its instance or its class first."""

    owner: Any
    name: str
    original: Any


def targets(row: str, owners: Iterable[Any] = ()) -> Iterator[Target]:
    """The row's targets that this torch has. `owners` are for a row that names no module."""
    for module, paths in (group.split(":") for group in PATCHES[row].targets.split()):
        for path in paths.split(","):
            *steps, name = path.rstrip("?").split(".")
            try:
                for root in [importlib.import_module(module)] if module else owners:
                    owner = functools.reduce(getattr, steps, root)
                    value = getattr(owner if module or hasattr(owner, name) else builtins, name)
                    if _is_class_method(owner, name):  # It may be built in, and then has no `__func__`.
                        value = functools.partial(_call_class_method, inspect.getattr_static(owner, name))
                    yield Target(owner, name, value)
            except (ImportError, AttributeError):
                if not (path.endswith("?") or PATCHES[row].only_saves_time):
                    raise


@contextmanager
def patch(
    row: str, replace: Callable[[Target], Any], owners: Iterable[Any] = (), in_other_threads: Any = None
) -> Iterator[None]:
    """Inside the block, each of the row's targets is `replace(target)`. Hold a lock, such as the compile lock.

    `in_other_threads` is a function that takes the original's place there.
    """
    with ExitStack() as stack:
        for owner, name, current in targets(row, owners):
            how = PATCHES[row].how
            if how is How.CODE and not (isinstance(current, FunctionType) and current.__closure__ is None):
                how = How.WRAPPER  # The user has wrapped or mocked the function, so its code cannot be swapped.
            original = with_globals(current) if how is How.CODE else current
            value = replace(Target(owner, name, original))
            if how is not How.SHARED:
                value = by_thread(value, in_other_threads or original, stack)
            value = classmethod(value) if _is_class_method(owner, name) else value
            stack.enter_context(_with_code_of(current, value) if how is How.CODE else patched(owner, name, value))
        yield


def register_hooks(row: str, *hooks: Callable[..., Any]) -> None:
    """Install a global hook through each of the row's targets, for the life of the process."""
    for target, hook in zip(targets(row), hooks):
        target.original(hook)


def _is_class_method(owner: Any, name: str) -> bool:
    return isinstance(owner, type) and getattr(getattr(owner, name), "__self__", None) is owner


def _call_class_method(method: Any, cls: type, /, *args: Any, **kwargs: Any) -> Any:
    return method.__get__(None, cls)(*args, **kwargs)


class _Thread(threading.local):
    signal_handlers = 0
    """How many signal handlers have interrupted hal in this thread, and are still running. They get no patches."""


this_thread = _Thread()


def by_thread(replacement: Callable[..., Any], original: Callable[..., Any], stack: ExitStack | None = None) -> Any:
    """A function that calls `replacement` in this thread, until any `stack` closes; and otherwise `original`."""
    patcher = threading.local()
    patcher.signal_handlers = this_thread.signal_handlers
    if stack is not None:  # A module that is imported meanwhile may keep the function.
        stack.callback(vars(patcher).clear)

    def choose_by_thread(*args: Any, **kwargs: Any) -> Any:
        is_patcher = getattr(patcher, "signal_handlers", None) == this_thread.signal_handlers
        return (replacement if is_patcher else original)(*args, **kwargs)

    return choose_by_thread


def _call_on(*args: Any, hal_function: Callable[..., Any], **kwargs: Any) -> Any:
    return hal_function(*args, **kwargs)


@contextmanager
def _with_code_of(function: Any, replacement: Any) -> Iterator[None]:
    code, defaults = function.__code__, function.__kwdefaults__
    try:
        function.__kwdefaults__ = {**(defaults or {}), "hal_function": replacement}
        function.__code__ = _call_on.__code__
        yield
    finally:
        function.__code__ = code
        function.__kwdefaults__ = defaults


def with_globals(function: Any, **values: Any) -> Any:
    """A copy of a Python function that finds these values under its global names. The function is left alone."""
    names = {**function.__globals__, **values} if values else function.__globals__
    copy = FunctionType(function.__code__, names, function.__name__, function.__defaults__, function.__closure__)
    copy.__kwdefaults__ = function.__kwdefaults__
    return copy


@contextmanager
def patched(owner: Any, name: str, value: Any) -> Iterator[None]:
    """Set an attribute for a while. Outside this file it is only for hal's own objects and for a model's modules."""
    saved = {name: vars(owner)[name]} if name in vars(owner) else {}
    try:
        setattr(owner, name, value)
        yield
    finally:
        if vars(owner).get(name) is value:  # Otherwise another thread has set its own.
            setattr(owner, name, saved[name]) if saved else delattr(owner, name)


@contextmanager
def patched_attributes(instance: Any, values: dict[str, Any]) -> Iterator[None]:
    """Set an instance's attributes for a while, bypassing its `__setattr__`."""
    attributes = vars(instance)
    originals = {name: attributes[name] for name in values if name in attributes}
    try:
        attributes.update(values)
        yield
    finally:
        for name in values.keys() - originals.keys():
            attributes.pop(name, None)
        attributes.update(originals)
