"""Capture: Python runs once, and what it did is a list of operators from then on."""

import itertools

import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_flatten, tree_map

from ipu_machine import Error

_NO_HANDLER = ("tril", "isinf", "nonzero", "masked_select", "_safe_softmax", "_scaled_dot_product")
_NEEDS_DATA = ("_local_scalar_dense", "is_nonzero", "equal")


class Graph(TorchDispatchMode):
    def __init__(self):
        super().__init__()
        self.operators, self.inputs, self.outputs, self.losses, self.notes = [], [], [], [], []
        self.constants, self.weights, self.groups = {}, {}, {}
        self.tensors = []
        self.ipu, self.visited = 0, [0]
        self.places = {}
        """The IPU of each weight, which is where it is first used."""
        self._numbers, self._names = {}, {}

    @classmethod
    def _should_skip_dynamo(cls):
        return False

    def add_input(self, tensor):
        self.inputs.append(self._number(_checked(tensor)))

    def add_weight(self, name, tensor):
        """PopART has no variables of integers, so those are compiled in."""
        if tensor.is_floating_point():
            self.weights[name] = self._number(_checked(tensor))
            self._names[self.weights[name]] = name
        else:
            self.constants[self._number(tensor)] = tensor.clone()

    def add_output(self, tensor):
        self.outputs.append(self._number(_checked(tensor)))

    def add_group(self, index, tensors):
        self.groups.update({self._names[self._number(tensor)]: index for tensor in tensors})

    def add_loss(self, tensor):
        self._check_block()
        self.losses.append(self._number(tensor))

    def begin_block(self, ipu):
        self.ipu = ipu

    @property
    def stages(self):
        return [ipu for ipu, _ in itertools.groupby(self.visited)]

    def structure(self):
        """What PopART hashes: operators and types, and no constant's value."""
        return repr([op for op, *_ in self.operators]), tuple((each.shape, each.dtype) for each in self.tensors)

    def run(self, inputs, weights, with_gradients):
        values = {number: tensor.clone() for number, tensor in self.constants.items()}
        values.update(zip(self.inputs, inputs))
        values.update({number: weights[name] for name, number in self.weights.items()})
        for op, arguments, results, had_gradients in self.operators:
            args, kwargs = tree_map(lambda x: values[x.number] if isinstance(x, _Ref) else x, arguments)
            with torch.set_grad_enabled(with_gradients and had_gradients):
                values.update(zip(results, _tensors(op(*args, **kwargs))))
        return [values[number] for number in self.outputs], [values[number] for number in self.losses]

    def __torch_dispatch__(self, op, types, args=(), kwargs=None):
        kwargs, name = kwargs or {}, op.overloadpacket.__name__
        if op.namespace != "aten":
            return op(*args, **kwargs)
        if name in _NEEDS_DATA:
            raise Error(f"aten::{name}: tensors hold no data while the model is captured")
        if name.startswith(_NO_HANDLER):
            raise Error(f"Unsupported ops found in compiled model: [aten::{name}]")
        arguments = tree_map(self._reference, (args, kwargs))
        if name != "detach":
            self._place(name, _tensors((args, kwargs)))
        result = op(*args, **kwargs)
        self.operators.append((op, arguments, [*map(self._number, _tensors(result))], torch.is_grad_enabled()))
        return result

    def _place(self, op, operands):
        self._check_block()
        self.visited.append(self.ipu)
        names = [self._names.get(self._number(tensor)) for tensor in operands]
        for name in filter(None, names):
            self.places.setdefault(name, self.ipu)
        if op.endswith("_") and names[0] and self.places[names[0]] != self.ipu:
            raise Error(f"{names[0]} lies on IPU {self.places[names[0]]}, and is written on IPU {self.ipu}")

    def _check_block(self):
        if self.ipu is None:
            raise Error("No active Block, all the ops must belong to a Block")

    def _reference(self, leaf):
        if not isinstance(leaf, torch.Tensor):
            return leaf
        if id(leaf) not in self._numbers:
            self.constants[self._number(leaf)] = leaf.detach().clone()
        return _Ref(self._number(leaf))

    def _number(self, tensor):
        if id(tensor) not in self._numbers:
            self._numbers[id(tensor)] = len(self.tensors)
            self.tensors.append(tensor)
        return self._numbers[id(tensor)]


class _Ref:
    def __init__(self, number):
        self.number = number


def _tensors(tree):
    return [leaf for leaf in tree_flatten(tree)[0] if isinstance(leaf, torch.Tensor)]


def _checked(tensor):
    if not tensor.numel():
        raise Error("Zero-sized tensors are unsupported")
    if tensor.dtype == torch.bfloat16:
        raise Error("an IPU has no bfloat16")
    return tensor
