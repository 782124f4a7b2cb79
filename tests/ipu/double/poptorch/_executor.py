"""The executor: it captures a model, and decides when weights and state are copied."""

import collections
import contextlib
import pickle

import torch
from ipu_machine import Error, attached
from ipu_machine.graph import Graph
from ipu_machine.session import Session

from hal_ipu.rehearsing.arithmetic import IpuArithmetic
from poptorch import _ops, optim
from poptorch._options import AutoStage


def inferenceModel(model, options=None):
    if options.Training.gradient_accumulation != 1:
        raise Error("You must set gradientAccumulation to 1")
    return Executor(model, options, None)


def trainingModel(model, options=None, optimizer=None):
    return Executor(model, options, optimizer)


class _Stages:
    def __init__(self, graph, strategy):
        self._graph, self._strategy, self._stages = graph, strategy, {}

    def beginStage(self, user_id, ipu_id):
        assert ipu_id is not None or self._strategy.stage is not AutoStage.SameAsIpu, "no IPU was specified"
        stage = self._stages.setdefault(user_id or object(), len(self._stages) + 1)
        self._graph.begin_block(stage if ipu_id is None else ipu_id)


class Executor:
    def __init__(self, model, options, optimizer):
        options._values["frozen"] = True
        self.model, self.options, self._optimizer = model, options, optimizer
        self._session = self._inputs = None
        self._host_weights_are_old = False
        if optimizer is not None:
            self.setOptimizer(optimizer)

    def compile(self, *inputs):
        self._build(inputs, None)

    def save(self, filename, export_model=True, save_rng_state=True):
        with open(filename, "wb") as file:
            pickle.dump((self._compiled().export(), self._inputs), file)

    def loadExecutable(self, filename):
        with open(filename, "rb") as file:
            exported, inputs = pickle.load(file)
        self._build(inputs, exported)

    def __call__(self, *inputs):
        assert self.options.connection_type == 0, "Trying to run a model on an offline device"
        if [(each.shape, each.dtype) for each in inputs] != [(each.shape, each.dtype) for each in self._inputs]:
            raise Error("Shape mismatch")
        if not self.isAttachedToDevice():
            self.attachToDevice()
        self._write_optimizer()
        results = self._session.run(inputs)
        self._host_weights_are_old = self._optimizer is not None
        if isinstance(self._optimizer, optim.Optimizer):
            self._optimizer.host_state_is_dirty = True
        return tuple(results)

    def copyWeightsToDevice(self):
        self._host_weights_are_old = False
        self._read_optimizer()
        self._compiled().write_weights(self._tensors())

    def copyNamedBuffersToDevice(self):
        buffers = dict(self.model.named_buffers())
        self._compiled().write_buffers({name: buffers[name] for name in self.options._values["updatableNamedBuffers"]})

    def copyWeightsToHost(self):
        self._host_weights_are_old = False
        self._compiled().read_weights(self._tensors())

    def setOptimizer(self, optimizer):
        assert optimizer is self._optimizer, "the stand-in keeps one optimizer"
        if isinstance(optimizer, optim.Optimizer):
            optimizer.state_dict = lambda: (self._read_optimizer(), optimizer.get_state_dict())[1]
        self._settings = optim.as_dict(optimizer)
        if self.isAttachedToDevice():
            self._session.optimizer.replace(self._settings)
            self._write_optimizer()

    def isAttachedToDevice(self):
        return self._session in attached

    def attachToDevice(self):
        if self.isAttachedToDevice():
            raise Error("Device is already attached")
        self._compiled().attach()
        self._on_attach()

    def detachFromDevice(self):
        if not self.isAttachedToDevice():
            raise Error("Device is not attached")
        if self._host_weights_are_old:
            self.copyWeightsToHost()
        self._read_optimizer()
        self._session.detach()

    def destroy(self):
        if self.isAttachedToDevice():
            self.detachFromDevice()
        self._session = None

    def _build(self, inputs, exported):
        options = self.options
        factor = options.device_iterations * options.replication_factor * options.Training.gradient_accumulation
        assert all(factor == 1 or len(tensor) % factor == 0 for tensor in inputs), "Invalid batch dimension"
        graph = self._capture([(tensor.chunk(factor)[0] if factor > 1 else tensor).clone() for tensor in inputs])
        self._session = Session(graph, options._values, self._optimizer and self._settings, exported)
        self._inputs = inputs
        if self.isAttachedToDevice():
            self._on_attach()

    def _capture(self, inputs):
        graph, tensors = Graph(), self._tensors()
        names = collections.defaultdict(list)
        for name, tensor in self.model.state_dict(keep_vars=True).items():
            names[id(tensor)].append(name)
        for first, *others in names.values():
            if others and not isinstance(tensors[first], torch.nn.Parameter):
                raise KeyError(first)
        for tensor in inputs:
            graph.add_input(tensor)
        for name, tensor in tensors.items():
            graph.add_weight(name, tensor)
        for index, group in enumerate(self._optimizer.param_groups if self._optimizer else ()):
            graph.add_group(index, group["params"])
        with contextlib.ExitStack() as stack:
            for tensor in tensors.values():  # The model's own are not written to while it is captured.
                stack.callback(setattr, tensor, "data", tensor.data)
                tensor.data = tensor.data.clone()
            _ops.capturing.append(graph)
            stack.callback(_ops.capturing.pop)
            _ops.Block._stages_manager = _Stages(graph, self.options.strategy)
            stack.callback(setattr, _ops.Block, "_stages_manager", None)
            with IpuArithmetic(), graph:
                results = self.model(*inputs)
        for name in (name for name, tensor in tensors.items() if self._tensors().get(name) is not tensor):
            raise Error(f"Buffer {name} is reassigned within the model when calling the forward method")
        for result in results:
            graph.add_output(result)
        return graph

    def _on_attach(self):
        self.copyWeightsToDevice()
        if self._optimizer is not None:
            self._session.optimizer.replace(self._settings)
        if isinstance(self._optimizer, optim.Optimizer):
            self._optimizer.ipu_state_is_dirty = self._optimizer.has_state()
            self._optimizer.host_state_is_dirty = not self._optimizer.has_state()
            self._write_optimizer()

    def _read_optimizer(self):
        if isinstance(self._optimizer, optim.Optimizer) and self._optimizer.host_state_is_dirty:
            self._optimizer.set_state_dict(self._compiled().read_optimizer())
            self._optimizer.ipu_state_is_dirty = False

    def _write_optimizer(self):
        if isinstance(self._optimizer, optim.Optimizer) and self._optimizer.ipu_state_is_dirty:
            if self._optimizer.has_state():
                self._session.write_optimizer(self._optimizer.get_state_dict())
            self._optimizer.ipu_state_is_dirty = False

    def _tensors(self):
        return {**dict(self.model.named_parameters()), **dict(self.model.named_buffers())}

    def _compiled(self):
        if self._session is None:
            raise Error("Model has not been compiled or has been destroyed.")
        return self._session
