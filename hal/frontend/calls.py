"""One call of a model: its flat tensors, and the signature that picks a variant."""

from __future__ import annotations

import inspect
from typing import Any, Callable, Mapping, NamedTuple, Sequence

import torch
from torch import Tensor, nn

from hal._torch.eager import HOOK_TABLES
from hal.errors import OR_FALL_BACK, InputError, suggest
from hal.frontend.context import Context, current_context
from hal.frontend.effects import Effect
from hal.frontend.encoders import encoders_of, off_fast_path
from hal.frontend.entries import ENTRIES, ENTRY, is_saved
from hal.frontend.isolation import is_isolated
from hal.frontend.library import model_library
from hal.frontend.shadow import Slot
from hal.frontend.tensors import Strides, blank, laid_out, plain, spec_of, strides_of, type_of, view_of
from hal.frontend.tree import Builder, Flattener, Node, constant, paths

_CPU = torch.device("cpu")
_SIMPLE = (type(None), bool, int, float, str)


class Signature(NamedTuple):
    """All about a call that a variant is compiled for. `CallSpec` explains the last four."""

    arguments: tuple[tuple[str, Node], ...]
    """By name, without the arguments that only spell out a default."""
    types: tuple[Any, ...]
    positions: tuple[int, ...]
    strides: tuple[tuple[int, Strides], ...] = ()
    context: Context = Context()
    tracked: frozenset[int] | None = None

    def sizeless(self) -> Signature:
        """The signature with each tensor's rank in the place of its shape."""
        return self._replace(types=tuple([(len(shape), *rest) for shape, *rest in self.types]))


class CallSpec(NamedTuple):
    """How to turn flat tensors back into a call."""

    names: tuple[str, ...]
    arguments: tuple[Node, ...]
    keywords: frozenset[str]
    state: tuple[str, ...]
    """Names of the model's tensors that forward changes. They follow the arguments' tensors."""
    positions: tuple[int, ...]
    """For each tensor of the arguments and the state, its position in the flat list. A repeated tensor stands once."""
    strides: tuple[tuple[int, Strides], ...] = ()
    """By position in the flat list, the strides of each tensor that the model must get non-contiguous."""
    context: Context = Context()
    tracked: frozenset[int] | None = None
    """The tensors that require a gradient, by their index in `positions`; None if the model gives no gradients."""
    effects: tuple[Effect, ...] = ()
    """The Python values that forward is known to write to."""

    @property
    def entry(self) -> str | None:
        """The name of the call's entry; None for the model's forward."""
        return self.arguments[0].detail if self.names[:1] == (ENTRY,) else None

    @property
    def has_blank_examples(self) -> bool:
        """See `Entry`."""
        return self.entry is not None and ENTRIES[self.entry].has_blank_examples

    def leaves(self) -> list[tuple[str, Node]]:
        """The arguments' tensors and constants, by name."""
        return [leaf for name, node in zip(self.names, self.arguments) for leaf in paths(node, name)]

    def tensor_names(self) -> tuple[str, ...]:
        """A name for each flat tensor."""
        every = [name for name, node in self.leaves() if node.kind == "tensor"]
        every += [f"self.{name}" for name in self.state]
        first: dict[int, str] = {}
        for position, name in zip(self.positions, every):
            first.setdefault(position, name)
        return tuple(first.values())

    def with_strides(self, tensors: Sequence[Tensor]) -> list[Tensor]:
        """Flat tensors as the model must get them."""
        strides = dict(self.strides)
        return [laid_out(tensor, strides.get(place)) for place, tensor in enumerate(tensors)]

    def unflatten(self, tensors: Sequence[Tensor]) -> tuple[list[Any], dict[str, Any], Builder]:
        """The positional and keyword arguments; and their builder, in which the state's tensors are left."""
        builder = Builder([tensors[position] for position in self.positions])
        values = {name: builder.build(node) for name, node in zip(self.names, self.arguments)}
        keywords = {name: value for name, value in values.items() if name in self.keywords}
        return [value for name, value in values.items() if name not in keywords], keywords, builder


class Call(NamedTuple):
    """A call of a model as flat tensors, with the spec that rebuilds its arguments."""

    signature: Signature
    spec: CallSpec
    tensors: list[Tensor]
    containers: Sequence[Any] = ()
    lengths: Sequence[int] = ()
    """For each table of buckets, the length before padding."""

    def describe(self) -> dict[str, str]:
        """The signature for people: each tensor's spec and each constant's value, by name."""
        if self.spec.entry and (summarize := ENTRIES[self.spec.entry].summarize):
            return {**summarize(self.arguments()[1]), **self.spec.context.describe()}
        specs = dict(zip(self.spec.tensor_names(), map(spec_of, self.tensors)))
        for name, node in self.spec.leaves():
            if node.kind != "tensor" and name != ENTRY:
                specs[name] = f"{node.detail if node.kind == 'plain' else node.children[0].value!r:.60}"
        return {**specs, **self.spec.context.describe()}

    def arguments(self) -> tuple[list[Any], dict[str, Any]]:
        """Arguments that make this call again."""
        return self.spec.unflatten(self.spec.with_strides(self.tensors))[:2]

    def copied(self) -> Call:
        """The call as an example to keep: with contiguous copies of its tensors."""
        placed = zip(self.tensors, self._devices())
        if self.spec.has_blank_examples:
            return self._replace(tensors=[blank(t.shape, t.dtype, device) for t, device in placed], containers=())
        return self._replace(tensors=[plain(tensor).to(device, copy=True) for tensor, device in placed], containers=())

    def result_devices(self, usual: tuple[torch.device, ...]) -> tuple[torch.device, ...]:
        """A saved model takes tensors from any device, and its results follow them there."""
        moved = (tensor.device for tensor, device in zip(self.tensors, self._devices()) if tensor.device != device)
        return usual if (device := next(moved, None)) is None else (device,) * len(usual)

    def _devices(self) -> list[torch.device]:
        """The devices of the flat tensors, as the signature has them."""
        by_place = {place: device for place, (_, _, device, _) in zip(self.spec.positions, self.signature.types)}
        return [by_place[place] for place in range(len(self.tensors))]

    def with_tensors(self, tensors: list[Tensor]) -> Call:
        """The same call with other flat tensors, which may have other shapes."""
        places = zip(self.spec.positions, self.signature.types)
        types = tuple((tensors[place].shape, tensors[place].dtype, *rest) for place, (_, _, *rest) in places)
        return self._replace(signature=self.signature._replace(types=types), tensors=tensors, containers=(), lengths=())

    def with_fields(self, **fields: Any) -> Call:
        """The same call with other `positions`, `strides`, `context` or `tracked`."""
        return self._replace(signature=self.signature._replace(**fields), spec=self.spec._replace(**fields))

    def with_effects(self, effects: tuple[Effect, ...]) -> Call:
        """The same call, for a run that records these effects."""
        return self._replace(spec=self.spec._replace(effects=effects))

    def simplified(self, mutating: bool) -> Call:
        """The call as if no tensor had unusual strides or were repeated. A `mutating` model still sees repeats."""
        if mutating:
            return self.with_fields(strides=())
        tensors = [self.tensors[position] for position in self.spec.positions]
        return self.with_fields(strides=(), positions=tuple(range(len(tensors))))._replace(tensors=tensors)


class Binding(NamedTuple):
    """The arguments in the order of forward's parameters. `order` has their places among the values as given."""

    names: tuple[str, ...]
    order: tuple[int, ...]
    keywords: frozenset[str]


class Binder:
    """Takes calls apart, so that position or keyword, and the keywords' order, make no difference."""

    def __init__(
        self,
        model: nn.Module,
        state: Mapping[str, Slot] | None = None,
        mutating: bool = False,
        tracks: bool = False,
        effects: tuple[Effect, ...] = (),
    ) -> None:
        self._model, self._effects = model, effects
        self._ordinary_encoders: dict[Any, tuple[str, ...]] = {}
        self.encoders: tuple[str, ...] = model.ordinary_encoders if is_saved(model) else tuple(encoders_of(model))  # type: ignore[assignment]
        self._tracks = tracks
        self._state = state or {}
        # Python can tell a repeated object; a write also shows through another object over the same memory.
        self._identity: Callable[[Tensor], Any] = view_of if mutating else id
        self._bindings: dict[tuple[Any, ...], Binding] = {}
        try:
            self.signature = inspect.signature(model.forward)
        except (TypeError, ValueError):
            self.signature = inspect.signature(lambda *args, **kwargs: None)
        # A decorator, a hook or the model's own __call__ can tell an argument that is spelt out from one that is not.
        hidden = has_own_call(model) or bool(vars(model)[HOOK_TABLES[0]])
        self._implied = {} if hidden else model_library().keyword_defaults(model)
        is_wrapped = hidden or (hasattr(model.forward, "__wrapped__") and not self._implied)
        self._type_of = _type_on_cpu if is_saved(model) else type_of
        kinds = (type(None), bool) if is_wrapped or is_saved(model) else _SIMPLE
        declared = {name: [p.default] for name, p in self.signature.parameters.items() if type(p.default) in kinds}
        self.defaults: dict[str, Sequence[Any]] = getattr(type(model), "saved_defaults", None) or {
            name: [*declared.get(name, ()), *self._implied.get(name, ())] for name in {**declared, **self._implied}
        }
        """By name, the values that mean the same as leaving an argument out."""

    def names(self, count: int) -> list[str]:
        """Names for the first `count` positional arguments."""
        parameters = self.signature.parameters.values()
        named = [p.name for p in parameters if p.kind in (p.POSITIONAL_ONLY, p.POSITIONAL_OR_KEYWORD)]
        rest = next((p.name for p in parameters if p.kind == p.VAR_POSITIONAL), "args")
        return (named + [f"{rest}[{index}]" for index in range(count)])[:count]

    def named(self, args: Sequence[Any], kwargs: Mapping[str, Any]) -> dict[str, Any]:
        """All arguments by name, the positional ones first."""
        return {**dict(zip(self.names(len(args)), args)), **kwargs}

    def bind(self, args: Sequence[Any], kwargs: Mapping[str, Any]) -> Call:
        """Take a call apart."""
        is_entry = ENTRY in kwargs
        if self._implied and not is_entry:  # Without them the model reads its config, and so the guards follow that.
            kwargs = {
                name: value for name, value in kwargs.items() if not _is_among(value, self._implied.get(name, ()))
            }
        binding, values = self.binding(args, kwargs), (*args, *kwargs.values())
        flattener = Flattener()
        nodes, significant = [], []
        for name, index in zip(binding.names, binding.order):
            nodes.append(flattener.visit(values[index]))
            if is_entry or not _is_among(values[index], self.defaults.get(name, ())):
                significant.append((name, nodes[-1]))
        every = flattener.tensors + [slot.tensor for slot in self._state.values()]
        try:
            types = tuple(map(self._type_of, every))
        except RuntimeError as error:
            raise InputError("hal cannot pass nested tensors", help=f"pad them to one shape; {OR_FALL_BACK}") from error
        places: dict[Any, tuple[int, Tensor]] = {}
        # An entry is hal's own code, in which neither repeats nor strides show.
        identities = range(len(every)) if is_entry else map(self._identity, every)
        positions = tuple([places.setdefault(key, (len(places), t))[0] for key, t in zip(identities, every)])
        strides = tuple([(place, found) for place, t in places.values() if not is_entry and (found := strides_of(t))])
        tracked = frozenset([index for index, t in enumerate(every) if t.requires_grad]) if self._tracks else None
        shared = positions, strides, self.context(args, kwargs), tracked
        spec = CallSpec(binding.names, tuple(nodes), binding.keywords, tuple(self._state), *shared, self._effects)
        tensors = [tensor for _, tensor in places.values()]
        return Call(Signature(tuple(significant), types, *shared), spec, tensors, flattener.containers)

    def context(self, args: Sequence[Any], kwargs: Mapping[str, Any]) -> Context:
        """The calling thread's context, for a call with these arguments."""
        if not self.encoders or is_isolated():
            return current_context()
        if is_saved(self._model):
            ordinary = self.encoders if torch.is_grad_enabled() else ()
        else:
            ordinary = off_fast_path(self._model, self.encoders, args, kwargs, self._ordinary_encoders)
        return current_context()._replace(ordinary_encoders=ordinary)

    def rebind(self, call: Call, args: Sequence[Any], kwargs: Mapping[str, Any]) -> Call:
        """Like `bind`, for arguments that were made from `call`, whose context, gradients and lengths they keep."""
        new = self.bind(args, kwargs)._replace(lengths=call.lengths)
        old_tracked, new_tracked = call.spec.tracked, new.spec.tracked
        tracked = None if old_tracked is None or new_tracked is None else old_tracked | new_tracked
        return new.with_fields(context=call.spec.context, tracked=tracked)

    def binding(self, args: Sequence[Any], kwargs: Mapping[str, Any]) -> Binding:
        """How these arguments meet forward's parameters, or an `InputError`."""
        key = (len(args), *kwargs)
        return self._bindings.get(key) or self._bindings.setdefault(key, self._plan(args, kwargs))

    def _plan(self, args: Sequence[Any], kwargs: Mapping[str, Any]) -> Binding:
        parameters = self.signature.parameters
        if ENTRY in kwargs:
            return Binding(tuple(kwargs), tuple(range(len(kwargs))), frozenset(kwargs))
        try:
            self.signature.bind(*args, **kwargs)
        except TypeError as error:
            unknown = [name for name in kwargs if name not in parameters]
            if unknown and not any(p.kind == p.VAR_KEYWORD for p in parameters.values()):
                problem, hint = f"it has no argument {unknown[0]!r}", suggest(unknown[0], parameters)
            else:
                problem, hint = str(error), f"its arguments are: {', '.join(parameters) or 'none'}"
            message = f"the inputs do not fit {type(self._model).__name__}.forward: {problem}"
            raise InputError(message, help=hint, stage="inputs") from error
        given = [*self.names(len(args)), *kwargs]
        rank = {name: index for index, name in enumerate(parameters)}
        by_keyword = sorted(range(len(args), len(given)), key=lambda index: rank.get(given[index], len(rank)))
        order = (*range(len(args)), *by_keyword)
        return Binding(tuple(given[index] for index in order), order, frozenset(kwargs))


def has_own_call(model: nn.Module) -> bool:
    """Whether the model's class overrides `__call__`."""
    return any("__call__" in vars(cls) for cls in type(model).__mro__ if cls is not nn.Module)


def _type_on_cpu(tensor: Tensor) -> tuple[Any, ...]:
    return tensor.shape, tensor.dtype, tensor.device if tensor.is_meta else _CPU, tensor.layout


def _is_among(value: Any, defaults: Sequence[Any]) -> bool:
    return type(value) in _SIMPLE and constant(value) in map(constant, defaults)
