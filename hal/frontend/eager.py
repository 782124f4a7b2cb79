"""One eager run, to learn what a call reads, returns and changes."""

from __future__ import annotations

import re
import sys
import threading
from contextlib import ExitStack, suppress
from dataclasses import dataclass, field, replace
from typing import Any, Callable, Collection, Iterable, Sequence, TypeVar

import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from hal._torch.dynamo import is_from_dynamo
from hal._torch.patches import Target, patch
from hal.errors import OR_FALL_BACK, HalError, IndexRangeError, InputError, summarize
from hal.frontend.calls import Call, CallSpec
from hal.frontend.effects import Effect
from hal.frontend.encoders import encoders_of
from hal.frontend.flat import FlatModule, Outcome, invoke
from hal.frontend.frames import source_of
from hal.frontend.guards import EVERY, WATCHED, Reads
from hal.frontend.isolation import PrivateRng, host_draws, reseed, reseed_host
from hal.frontend.paths import Field, Root, describe
from hal.frontend.results import ResultSpec
from hal.frontend.shadow import slots
from hal.frontend.survey import Survey
from hal.frontend.tensors import agree, spec_of, storage_of, without_history
from hal.frontend.tree import paths
from hal.frontend.watching import WriteMarks

T = TypeVar("T")

_SEEDS = (1, 2, 3)


@dataclass(frozen=True)
class EagerRun:
    """What an eager run showed."""

    module: FlatModule
    """The copy of the model that ran, as it stands afterwards."""
    spec: ResultSpec
    results: list[Tensor]
    dtypes: set[torch.dtype]
    """The dtypes of all tensors that were computed."""
    uses_rng: bool
    """Whether forward drew from torch's generators."""
    drew_on_host: bool = False
    """Whether forward drew from Python's or NumPy's generator."""
    leaves: Sequence[Tensor] = ()
    """Every tensor in the result, the edited arguments, the effects and the state. See `ResultSpec`."""
    effects: tuple[Effect, ...] = ()
    """All effects that are known after this run. If the call was bound with others, it has to be bound again."""
    masks_an_encoder: bool = False
    """Whether an `nn.TransformerEncoder` got a padding mask."""
    reads: Reads = field(default_factory=Reads)
    written: Sequence[str] = ()
    """Tensors of the model that forward changed, and that the call does not yet pass as state."""
    reassigned: Sequence[str] = ()
    """The `written` tensors that forward replaced, rather than wrote to in place."""
    random: bool = False
    """Whether the results depend on random numbers. `with_randomness` finds that out."""


class Observer(TorchFunctionMode):
    """Notes the dtypes that are computed, whether `as_strided` is used, and which of `tensors` no function takes."""

    def __init__(self, tensors: Iterable[Tensor] = ()) -> None:
        super().__init__()
        self.unused = set(map(id, tensors))
        self.dtypes: set[torch.dtype] = set()
        self.reads_storage = False

    def __torch_function__(self, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        self.reads_storage = self.reads_storage or "as_strided" in getattr(function, "__name__", "")
        for value in (*args, *(kwargs or {}).values()) if self.unused else ():
            self.unused.difference_update(map(id, value if isinstance(value, (list, tuple)) else [value]))
        result = function(*args, **(kwargs or {}))
        if isinstance(result, Tensor):
            self.dtypes.add(result.dtype)
        return result


def observed(action: Callable[[bool], T]) -> T:
    """Run `action(watch=True)`. If Dynamo, which torch.cond uses, fails on hal's watching, run it with False."""
    try:
        return action(True)
    except Exception as error:
        if not is_from_dynamo(error):
            raise
    return action(False)


def eager_failure(error: Exception, call: Call) -> HalError:
    """The error for inputs that the model itself refuses."""
    given = ", ".join(f"{name}={spec_of(tensor)}" for name, tensor in zip(call.spec.tensor_names(), call.tensors))
    place, help = source_of(error), "give inputs of the shapes, dtypes and ranges that the model takes"
    if "does not require grad" in str(error):
        help = 'hal runs forward without gradients: take them under torch.enable_grad(), and use backend="torch"'
        help += f"; {OR_FALL_BACK}"
    elif "not implemented for 'Half'" in str(error):
        help = 'this torch has no float16 on the CPU: leave the model in float32, and set precision="float16"'
    elif any(tensor.dtype == torch.float64 for tensor in call.tensors) and re.search("(?i)double|dtype", str(error)):
        help = 'an input is float64, as NumPy makes them: convert it with array.astype("float32") or tensor.float()'
    return (IndexRangeError if isinstance(error, IndexError) else InputError)(
        f"the model itself, in eager PyTorch, fails on these inputs: {summarize(error)}",
        notes=[f"inputs: {given or 'no tensors'}", *([f"at {place}"] if place else [])],
        help=help,
    )


def run_once(
    model: nn.Module, scratch: nn.Module, call: Call, watched: Sequence[Survey], effects: Collection[str] = ()
) -> EagerRun:
    """Run `scratch`, a shadow of `model`, on copies of the call's tensors.

    Reads are noted if any surveys are `watched`. The tensors named in `effects` are known not to be state.
    """
    reseed(0)
    inputs = call.spec.with_strides(call.tensors)
    tensors = call.spec.with_strides([tensor.clone() for tensor in call.tensors])
    marks = [WriteMarks([tensor]) for tensor in tensors]
    weights = {name: (slot, slot.tensor, WriteMarks([slot.tensor])) for name, slot in slots(scratch).items()}
    observer = Observer(tensor for _, tensor, _ in weights.values() if not isinstance(tensor, nn.Parameter))
    draws, has_masks = host_draws(), []

    def note_mask(layer: nn.Module, args: Any, kwargs: Any) -> None:
        has_masks.append(kwargs.get("src_key_padding_mask") is not None)

    with ExitStack() as stack:
        for encoder in encoders_of(scratch).values():
            stack.enter_context(encoder.layers[0].register_forward_pre_hook(note_mask, with_kwargs=True))
        generators = stack.enter_context(PrivateRng())
        read = _watch_reads(watched, stack) if watched else None
        if watched:
            stack.enter_context(observer)
        outcome = invoke(scratch, call.spec, tensors)

    mutated = [i for i, tensor in enumerate(tensors) if _was_written(tensor, marks[i], inputs[i])]
    spec, results = _result_spec(outcome, call.spec, tensors, mutated)
    spec = spec._replace(reads_storage=observer.reads_storage)
    unused = observer.unused - set(map(id, outcome.leaves)) if watched else set()
    originals, written, reassigned = slots(model), [], []
    for name, (slot, old, mark) in weights.items():
        if name in effects:
            continue
        if slot.tensor is old:
            written += [name] if _was_written(old, mark, originals[name].tensor) else []
        # An attribute that is assigned before it is read is an effect, as with the weight of `weight_norm`.
        elif not (slot.is_attribute and id(old) in unused):
            written.append(name)
            reassigned.append(name)
    return EagerRun(
        FlatModule(scratch, call.spec, spec, None),
        spec,
        [*map(without_history, results)],
        observer.dtypes if watched else {tensor.dtype for _, tensor, _ in weights.values()},
        uses_rng=generators.drew,
        drew_on_host=host_draws() != draws,
        leaves=[*map(without_history, outcome.leaves)],
        masks_an_encoder=any(has_masks),
        reads=Reads(None if read is None else frozenset(read)),
        written=written,
        reassigned=reassigned,
    )


def with_randomness(run: EagerRun, inputs: Sequence[Tensor], drew_past_hal: bool = False) -> EagerRun:
    """The run, with `random` set by trying other seeds. Drawing numbers is not enough: layer drop does so in eval mode.

    `drew_past_hal` says that forward drew through a name from `from random import ...`, which hal cannot seed.
    """

    def differs(seed: int, host_seed: int | str) -> bool:
        first = [result.clone() for result in run.results]  # That run had the seed 0.
        reseed(seed)
        reseed_host(host_seed)
        try:
            with PrivateRng():
                return not agree(first, run.module.forward(*inputs))
        except Exception:
            return True

    spec = run.spec
    if run.drew_on_host or drew_past_hal:
        host_seeds = ("lowest", "highest", *_SEEDS)  # The extremes also reach a branch that is seldom taken.
        spec = spec._replace(draws_in_python=drew_past_hal or any(differs(0, seed) for seed in host_seeds))
    is_random = spec.draws_in_python or (run.uses_rng and any(differs(seed, 0) for seed in _SEEDS))
    return replace(run, spec=spec, random=is_random)


def carried_pairs(spec: ResultSpec, call: Call, results: Sequence[Tensor]) -> tuple[tuple[int, int], ...]:
    """For each state tensor that keeps its shape and dtype, the index of its input and of its result."""
    count, first = len(call.tensors), len(spec.sources) - len(call.spec.state)
    by_result: dict[int, int] = {}
    for index, place in zip(call.spec.positions[::-1], spec.sources[first:][::-1]):
        result = len(spec.picked) + spec.mutated.index(place) if place in spec.mutated else place - count
        if result >= 0 and index not in by_result.values() and spec_of(results[result]) == spec_of(call.tensors[index]):
            by_result.setdefault(result, index)
    return tuple(sorted((index, result) for result, index in by_result.items() if results[result].numel()))


def _result_spec(
    outcome: Outcome, call: CallSpec, tensors: list[Tensor], mutated: list[int]
) -> tuple[ResultSpec, list[Tensor]]:
    result, edits, writes, leaves = outcome[:4]
    places = {id(tensor): index for index, tensor in enumerate(tensors)}
    picked = []
    for index, leaf in enumerate(leaves):
        if id(leaf) not in places:
            places[id(leaf)] = len(places)
            picked.append(index)
    results = [leaves[index] for index in picked] + [tensors[index] for index in mutated]
    trees = [(result, "output"), *((node, f"the {node.cls.__name__} argument") for _, node in edits)]
    trees += [(write.value, f"the stored {describe(write.effect.path)}") for write in writes]
    names = [name for tree in trees for name, node in paths(*tree) if node.kind == "tensor"]
    names += [f"self.{name}" for name in call.state]
    spec = ResultSpec(
        result,
        edits,
        tuple(picked),
        tuple(mutated),
        sources=tuple(places[id(leaf)] for leaf in leaves),
        names=(*(names[i] for i in picked), *(f"{call.tensor_names()[i]} after the call" for i in mutated)),
        dtypes=tuple(tensor.dtype for tensor in results),
        devices=tuple(tensor.device for tensor in results),
        writes=writes,
    )
    return spec, results


def _watch_reads(surveys: Sequence[Survey], stack: ExitStack) -> set[Root]:
    """Until the stack closes, collect each attribute that is used on the surveys' modules and plain objects.

    Only a patch of the class sees every read. Forward may reach the caller's model, as through a weak reference, and
    may read from other threads; and a copy with a subclass would answer `type(module) is nn.Linear` wrongly.
    A write counts as a read: setting the value that is already there shows no change, but may make one later.
    """
    names = {id(module): name for survey in surveys for name, module in survey.modules.items()}
    read: set[Root] = set()
    surveyed = {*names, *(id(entry.value) for survey in surveys for entry in survey.entries.values())}
    runner = threading.local()
    runner.is_this_thread = True

    def note(owner: Any, key: str) -> None:
        caller = sys._getframe(2) if key == EVERY else None
        if caller and caller.f_globals.get("__name__", "").split(".")[0] in ("torch", "hal"):
            if caller.f_code.co_name != "__setattr__":
                return  # torch reads `__dict__` to find a parameter.
            key = caller.f_locals.get("name", key)  # That is how a write to a module shows.
        read.add((names.get(id(owner), type(owner)), key))

    def noting(target: Target) -> Callable[..., Any]:
        cls, own = target.owner, vars(target.owner).get(target.name)

        def access(owner: Any, key: str, *value: Any) -> Any:
            if hasattr(runner, "is_this_thread") or id(owner) in surveyed:
                note(owner, key)
            if own is not None:
                return own(owner, key, *value)
            return super(cls, owner).__setattr__(key, *value) if value else super(cls, owner).__getattribute__(key)

        return access

    stack.enter_context(patch("module reads", noting))
    classes = {path[-1].cls for path in surveys[0].entries if isinstance(path[-1], Field)}
    # A class with a lookup of its own is not watched, so all of its fields are guarded. Modules now have one.
    for cls in [cls for cls in classes if not any("__getattribute__" in vars(base) for base in cls.__mro__[:-1])]:
        with suppress(TypeError):  # A built-in class cannot be watched.
            stack.enter_context(patch("object reads", noting, [cls]))
            read.add((cls, WATCHED))
    return read


def _was_written(tensor: Tensor, marks: WriteMarks, original: Tensor) -> bool:
    if not marks.hold():
        return True
    # Batch norm, and writes through .data, leave no mark.
    copied = storage_of(tensor) != storage_of(original) and not tensor.is_quantized
    return copied and not agree([tensor], [original], tolerance=0.0)
