import copy
import itertools
import os
import pickle

import torch

from poptorch._options import AutoStage, OutputMode, ShardedExecution

executors = []
attached = {}
failures = {}
"""Exceptions to raise, under "compile" or "run"."""

_entered = []
_losses = []
_NARROW = {torch.int64: torch.int32, torch.float64: torch.float32}


class Error(Exception):
    pass


class RecoverableError(Error):
    recovery_action = None


class _Block:
    def __init__(self, name, ipu):
        self.place = (name, ipu)

    def __call__(self, module, inputs):
        _entered.append(self.place)


def BeginBlock(layer_to_call, user_id=None, ipu_id=None):
    assert isinstance(user_id, str)
    assert isinstance(ipu_id, int)
    if any(isinstance(hook, _Block) for hook in layer_to_call._forward_pre_hooks.values()):
        raise Error("module has already been assigned to a block.")
    layer_to_call.register_forward_pre_hook(_Block(user_id, ipu_id))
    return layer_to_call


def identity_loss(x, reduction):
    assert reduction in ("sum", "mean", "none")
    _losses.append(x)
    return x


def _tensors(model):
    return {**dict(model.named_parameters()), **dict(model.named_buffers())}


class Executor:
    """The device has weights of its own, which change only by a training step or an explicit copy."""

    def __init__(self, model, options, optimizer):
        options.frozen = True
        self.model, self.options, self.optimizer = model, options, optimizer
        self.factor = options.device_iterations * options.replication_factor * options.Training.gradient_accumulation
        self.signature = self.device = None
        self.loaded = False
        executors.append(self)

    def compile(self, *inputs):
        if "compile" in failures:
            raise failures["compile"]
        for tensor in inputs:
            assert self.factor == 1 or len(tensor) % self.factor == 0, "Invalid batch dimension"
            assert tensor.dtype != torch.bfloat16
        self.device, self.device_optimizer = copy.deepcopy((self.model, self.optimizer))
        del _entered[:], _losses[:]
        copy.deepcopy(self.model)(*self._micro_batches(inputs)[0])
        self.blocks = dict(_entered)
        declared = {
            h.place[0] for m in self.model.modules() for h in m._forward_pre_hooks.values() if isinstance(h, _Block)
        }
        if declared - set(self.blocks):
            raise Error(f"blocks that never run: {declared - set(self.blocks)}")
        if self.optimizer is not None and len(_losses) != 1:
            raise Error("Couldn't find a loss in graph")
        self._check_layout([ipu for ipu, _ in itertools.groupby([0, *(ipu for _, ipu in _entered)])])
        self.signature = [(tensor.shape, tensor.dtype) for tensor in inputs]
        if self.options.offline is None:
            self._attach()

    def save(self, filename, export_model=True, save_rng_state=True):
        assert self.signature is not None, "Model has not been compiled"
        with open(filename, "wb") as file:
            pickle.dump(self.signature, file)

    def loadExecutable(self, filename):
        with open(filename, "rb") as file:
            self.compile(*(torch.zeros(shape, dtype=dtype) for shape, dtype in pickle.load(file)))
        self.loaded = True

    def _check_layout(self, stages):
        options = self.options
        if options.strategy.stage is AutoStage.SameAsIpu and stages != sorted(stages):
            raise Error("a pipeline cannot return to an earlier IPU")
        if not isinstance(options.strategy, ShardedExecution):
            training = self.optimizer is not None
            given = options.Training.gradient_accumulation if training else options.device_iterations
            if given < (2 * len(stages) - 1 if training else len(stages)):
                raise Error("it must be at least the number of pipeline stages")
        self.ipus = (max(stages) + 1) * options.replication_factor
        if self.ipus > 64:
            raise Error("Too many IPUs requested")
        if options.use_model and (options.replication_factor > 1 or options.offline):
            raise Error("the IPU Model cannot do that")
        rounded = 1 << (self.ipus - 1).bit_length()
        if rounded != self.ipus and not options.round_up:
            raise Error("the number of IPUs must be a power of 2")
        self.ipus = 0 if options.use_model else rounded

    def _attach(self):
        if self.ipus + sum(attached.values()) > int(os.environ.get("FAKE_IPUS", "0")):
            raise Error(f"Failed to acquire {self.ipus} IPU(s)")
        attached[self] = self.ipus
        self.copyWeightsToDevice()

    def _micro_batches(self, inputs):
        inputs = [t.to(_NARROW[t.dtype]).to(t.dtype) if t.dtype in _NARROW else t for t in inputs]
        return [[t.chunk(self.factor)[i] if self.factor > 1 else t for t in inputs] for i in range(self.factor)]

    def __call__(self, *inputs):
        assert self.options.offline is None, "Trying to run a model on an offline device"
        if [(tensor.shape, tensor.dtype) for tensor in inputs] != self.signature:
            raise Error("Shape mismatch")
        if "run" in failures:
            raise failures["run"]
        if not self.isAttachedToDevice():
            self._attach()
        results, per_update = [], self.factor // self.options.device_iterations
        for count, batch in enumerate(self._micro_batches(inputs), 1):
            with torch.set_grad_enabled(self.optimizer is not None):
                results.append(self.device(*batch))
                if self.optimizer is not None:
                    (_losses.pop() / per_update).backward()
            if self.optimizer is not None and count % per_update == 0:
                self.device_optimizer.step()
                self.device_optimizer.zero_grad()
        assert self.options.output_mode in (OutputMode.All, OutputMode.Final), "the double has no other mode"
        kept = results if self.options.output_mode is OutputMode.All else results[-self.options.replication_factor :]
        joined = [
            parts[0] if len(parts) == 1 else torch.cat([torch.atleast_1d(p) for p in parts]) for parts in zip(*kept)
        ]
        return tuple(tensor.detach().to(_NARROW.get(tensor.dtype, tensor.dtype)) for tensor in joined)

    def _copy(self, source, destination):
        if self.device is None:
            raise Error("Model has not been compiled or has been destroyed.")
        for name, tensor in _tensors(source).items():
            _tensors(destination)[name].data.copy_(tensor.data)

    def copyWeightsToDevice(self):
        self._copy(self.model, self.device)

    def copyWeightsToHost(self):
        self._copy(self.device, self.model)

    def setOptimizer(self, optimizer):
        for mine, theirs in zip(self.device_optimizer.param_groups, optimizer.param_groups):
            mine.update({key: value for key, value in theirs.items() if key != "params"})

    def isAttachedToDevice(self):
        return self in attached

    def detachFromDevice(self):
        if attached.pop(self, None) is None:
            raise Error("Device is not attached")

    def destroy(self):
        attached.pop(self, None)
        self.device = None
