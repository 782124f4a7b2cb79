"""A compiled program. Its weights and its optimizer's state lie on the device, and are lost when it detaches."""

import torch

from hal.plugin import eager_backward
from hal_ipu.rehearsing.arithmetic import IpuArithmetic
from ipu_machine import Error, attached, failures, ipu_count, programs, sessions, transfers
from ipu_machine.optimizers import Optimizer

_NARROW = {torch.int64: torch.int32, torch.float64: torch.float32}
_FINAL, _ALL, _NEVER, _PIPELINED = 0, 2, 2, 0


class Session:
    def __init__(self, graph, options, optimizer=None, exported=None):
        """`options` and `optimizer` are the dicts that PopTorch hands to its native core."""
        if "compile" in failures:
            raise failures["compile"]
        self.graph, self.options, self.loaded = graph, options, exported is not None
        self.factor = options["device_iterations"] * options["replication_factor"] * options["gradient_accumulation"]
        self._check_layout(training=bool(optimizer))
        self.cached = False
        if options.get("enableEngineCaching"):
            self.graph = programs.setdefault((options["cachePath"], graph.structure()), graph)
            self.cached = self.graph is not graph
        self.graph = programs.get(exported, self.graph)
        likes = {name: graph.tensors[number] for name, number in graph.weights.items()}
        self.weights = {
            name: torch.zeros(like.shape, dtype=like.dtype, requires_grad=bool(optimizer) and like.requires_grad)
            for name, like in likes.items()
        }
        trained = {name: weight for name, weight in self.weights.items() if weight.requires_grad}
        self.optimizer = Optimizer(optimizer, trained, graph.groups) if optimizer else None
        self._host_state = self._copy_of_state()
        if options["connection_type"] != _NEVER:
            self.attach()
        sessions.append(self)

    def attach(self):
        if self.ipus + sum(attached.values()) > ipu_count():
            raise Error(f"Failed to acquire {self.ipus} IPU(s)")
        attached[self] = self.ipus
        transfers["attach"] += 1

    def detach(self):
        del attached[self]
        for weight in self.weights.values():
            weight.data.fill_(torch.nan)

    def export(self):
        programs[f"exported {id(self)}"] = self.graph
        return f"exported {id(self)}"

    def write_weights(self, tensors):
        """With the weights goes the optimizer's state, as the host last saw it."""
        self._transfer("weights to device")
        for name, weight in self.weights.items():
            weight.data.copy_(_by_pointer(tensors[name]))
        for name, tensor in self._host_state.items():
            self.optimizer.state[name].copy_(tensor)

    def write_buffers(self, tensors):
        """The core pairs their addresses, sorted by name, with the buffers in the model's order."""
        self._transfer("buffers to device")
        for name, given in zip((name for name in self.weights if name in tensors), sorted(tensors)):
            self.weights[name].data.copy_(_by_pointer(tensors[given]))

    def read_weights(self, tensors):
        self._transfer("weights to host")
        for name, weight in self.weights.items():
            _by_pointer(tensors[name]).copy_(weight.data)

    def read_optimizer(self):
        self._transfer("optimizer to host")
        self._host_state = self._copy_of_state()
        return {"ipu_state": self._copy_of_state(), "ipu_param": {}}

    def write_optimizer(self, state):
        self._transfer("optimizer to device")
        for name, tensor in self.optimizer.state.items():
            assert state["ipu_state"][name].dtype == tensor.dtype
            tensor.copy_(_by_pointer(state["ipu_state"][name]))
        self._host_state = self._copy_of_state()

    def run(self, inputs):
        if "run" in failures:
            raise failures["run"]
        self._transfer("run")
        transfers["input elements"] += sum(tensor.numel() for tensor in inputs)
        inputs = [t.to(_NARROW[t.dtype]).to(t.dtype) if t.dtype in _NARROW else t.clone() for t in inputs]
        results, per_update = [], self.factor // self.options["device_iterations"]
        gradients = {}
        for index in range(self.factor):
            batch = [t.chunk(self.factor)[index] if self.factor > 1 else t for t in inputs]
            # Each replica has buffers of its own, and the host sees the first's.
            is_first = index % self.options["replication_factor"] == 0
            weights = {name: w if is_first or w.requires_grad else w.clone() for name, w in self.weights.items()}
            with torch.set_grad_enabled(self.optimizer is not None), IpuArithmetic():
                outputs, losses = self.graph.run(batch, weights, self.optimizer is not None)
                results.append([output.detach().clone() for output in outputs])
                for loss in losses[-1:] if self.optimizer else ():
                    eager_backward(loss)
            for name, weight in self.weights.items():
                if weight.grad is not None:
                    gradients[name], weight.grad = gradients.get(name, 0) + weight.grad.float() / per_update, None
            if self.optimizer is not None and (index + 1) % per_update == 0:
                self.optimizer.step(gradients)
                gradients = {}
        assert self.options["output_mode"] in (_ALL, _FINAL), "the stand-in has no other mode"
        kept = results if self.options["output_mode"] == _ALL else results[-self.options["replication_factor"] :]
        joined = [parts[0] if len(parts) == 1 else torch.cat(torch.atleast_1d(*parts)) for parts in zip(*kept)]
        return [tensor.to(_NARROW.get(tensor.dtype, tensor.dtype)) for tensor in joined]

    def _copy_of_state(self):
        return {name: tensor.clone() for name, tensor in self.optimizer.state.items()} if self.optimizer else {}

    def _transfer(self, kind):
        if self not in attached:
            raise Error(f"{kind}: must be attached to a device")
        transfers[kind] += 1

    def _check_layout(self, training):
        options, stages = self.options, self.graph.stages
        if training and not self.graph.losses:
            raise Error("Couldn't find a loss in graph")
        if options["execution_mode"] == _PIPELINED:
            given = options["gradient_accumulation" if training else "device_iterations"]
            if given < (2 * len(stages) - 1 if training else len(stages)):
                raise Error("it must be at least the number of pipeline stages")
        ipus = (max(stages) + 1) * options["replication_factor"]
        if ipus > 64:
            raise Error("Too many IPUs requested")
        if options.get("use_model") and (options["replication_factor"] > 1 or options["connection_type"] == _NEVER):
            raise Error("the IPU Model cannot do that")
        rounded = 1 << (ipus - 1).bit_length()
        if rounded != ipus and not options["auto_round_num_ipus"]:
            raise Error("the number of IPUs must be a power of 2")
        self.ipus = 0 if options.get("use_model") else rounded


def _by_pointer(tensor):
    """The native core gets a tensor's address, and none of its strides."""
    return tensor.data.as_strided((tensor.numel(),), (1,)).view(tensor.shape)
