"""The plan, run by PopTorch."""

from __future__ import annotations

import copy
import tempfile
from collections import defaultdict
from pathlib import Path
from typing import Any, Callable, Mapping, Sequence

from torch import Tensor, nn

from hal import InputError
from hal.plugin import Executable, Request, Training, stage
from hal_ipu.availability import import_poptorch
from hal_ipu.planning.plan import Plan
from hal_ipu.planning.structure import CONTAINERS
from hal_ipu.running.failures import translating
from hal_ipu.running.options import poptorch_options
from hal_ipu.running.prepared import Prepared

_EXECUTABLE = "executable.popef"


class _Seat:
    """The variants of one model take turns on its IPUs."""

    executor: Any = None

    def take(self, executor: Any) -> None:
        if self.executor not in (None, executor) and self.executor.isAttachedToDevice():
            self.executor.detachFromDevice()
        self.executor = executor


class PopTorchExecutable(Executable):
    """One PopTorch executor."""

    def __init__(self, request: Request, saved: Mapping[str, bytes] | None = None) -> None:
        poptorch = import_poptorch()
        self._seat: _Seat = request.shared.setdefault(_Seat, _Seat())
        self._source = request.config.source
        self._training = request.training
        self._simulated = request.device is not None and request.device.name == "model"
        if self._training is not None and self._seat.executor is not None:
            raise InputError(
                "training on an IPU keeps one input signature, because the optimizer's state lies on the device",
                code="signature",
                help="pad every batch to one shape, and drop a short last one",
            )
        modes = poptorch.MatMulSerializationMode
        self._prepared = prepared = Prepared(
            request,
            lambda left, right, mode, factor: poptorch.serializedMatMul(left, right, getattr(modes, mode), factor),
        )
        self._scratch = tempfile.TemporaryDirectory(prefix="hal-")
        self._executor: Any = None
        try:
            with stage("poptorch"), translating(prepared.plan, self._source, building=True):
                device = request.device.name if request.device else "ipu"
                options = poptorch_options(poptorch, prepared.plan, device, request.config.cache, self._scratch.name)
                _annotate(poptorch, prepared.plan, prepared.model)
                if self._training is None:
                    self._executor = poptorch.inferenceModel(prepared.module, options)
                else:
                    prepared.copy_from(self._training.tensors)
                    self._optimizer = _twin_optimizer(self._training, prepared)
                    step = _WithLoss(prepared.module, self._training.loss, poptorch.identity_loss)
                    self._executor = poptorch.trainingModel(step, options, self._optimizer)
                self._seat.take(self._executor)
                if saved is None:
                    self._executor.compile(*(tensor.cpu() for tensor in request.inputs or ()))
                else:
                    file = Path(self._scratch.name, _EXECUTABLE)
                    file.write_bytes(saved[_EXECUTABLE])
                    self._executor.loadExecutable(str(file))
        except BaseException:
            self.close()
            raise

    def run(self, inputs: Sequence[Tensor]) -> Sequence[Tensor]:
        prepared = self._prepared
        prepared.check(inputs)
        with translating(prepared.plan, self._source, building=False):
            self._seat.take(self._executor)
            if self._training is not None:
                self._follow_schedule(self._training)
            results = prepared.widened(self._executor(*(tensor.cpu() for tensor in inputs)))
            if self._training is not None:
                self._executor.copyWeightsToHost()
                # Only what changed, so that the rest is not rounded to the device's precision.
                mine = self._training.tensors
                changed = [
                    p for p in prepared.pieces() if not p.tensor.data.equal(mine[p.name].data[p.rows].to(p.tensor.data))
                ]
                for tensor, name, rows in changed:
                    mine[name].data[rows] = tensor.data.to(mine[name])
        return results

    def refresh(self, request: Request) -> bool:
        request.shared[_Seat] = self._seat
        self._training = request.training
        with translating(self._prepared.plan, self._source, building=False):
            if self._training is None:
                self._prepared.point_at(request.model)
            else:
                self._prepared.copy_from(self._training.tensors)
            if self._executor.isAttachedToDevice():  # Otherwise attaching uploads them.
                self._executor.copyWeightsToDevice()
        return True

    def save(self) -> Mapping[str, bytes]:
        if self._simulated:  # The IPU Model has no executable to export.
            return {}
        with tempfile.TemporaryDirectory(prefix="hal-") as folder:
            file = Path(folder, _EXECUTABLE)
            with translating(self._prepared.plan, self._source, building=False):
                self._executor.save(str(file), export_model=False)
            return {_EXECUTABLE: file.read_bytes()}

    def close(self) -> None:
        executor, self._executor = self._executor, None
        if self._seat.executor is executor:
            self._seat.executor = None
        try:
            if executor is not None:
                executor.destroy()
        finally:
            self._scratch.cleanup()

    def _follow_schedule(self, training: Training) -> None:
        """Pass on what the caller, or a scheduler, has changed in the optimizer."""
        changed = False
        for mine, theirs in zip(self._optimizer.param_groups, training.optimizer.param_groups):
            settings = {key: value for key, value in theirs.items() if key != "params" and mine.get(key) != value}
            mine.update(settings)
            changed = changed or bool(settings)
        if changed:
            self._executor.setOptimizer(self._optimizer)


class _WithLoss(nn.Module):
    """Tells PopTorch which result is the loss."""

    def __init__(self, module: nn.Module, loss: int, mark: Callable[..., Tensor]) -> None:
        super().__init__()
        self.module = module
        self._loss = loss
        self._mark = mark

    def forward(self, *inputs: Tensor) -> tuple[Tensor, ...]:
        results = list(self.module(*inputs))
        results[self._loss] = self._mark(results[self._loss], reduction="sum")
        return tuple(results)


def _annotate(poptorch: Any, plan: Plan, model: nn.Module) -> None:
    """Begin a block at each unit that runs: PopTorch cannot compile a block that never does."""
    marked: set[int] = set()

    def begin(module: nn.Module, name: str, ipu: int) -> None:
        if isinstance(module, CONTAINERS):
            for child in module.children():
                begin(child, name, ipu)
        elif id(module) not in marked:
            marked.add(id(module))
            poptorch.BeginBlock(module, name, ipu_id=ipu)

    for unit in filter(plan.runs, plan.units):
        begin(unit.module, unit.name, unit.ipu)
    for cut in plan.cuts:
        for index, ipu in enumerate(cut.ipus or ()):
            begin(model.get_submodule(f"{cut.name}.parts.{index}"), f"{cut.name}.{index}", ipu)

    def checkpoint(module: nn.Module, inputs: Any, output: Any) -> Any:
        if type(output) in (tuple, list):  # PopTorch refuses the None that layers often return beside tensors.
            return type(output)(checkpoint(module, inputs, item) for item in output)
        return poptorch.recomputationCheckpoint(output) if isinstance(output, Tensor) else output

    if plan.settings.training and plan.settings.options.recompute_checkpoint_every_layer:
        for stack in plan.stacks:
            for layer in stack.layers[:-1]:
                model.get_submodule(layer).register_forward_hook(checkpoint)


def _twin_optimizer(training: Training, prepared: Prepared) -> Any:
    """The caller's optimizer, over the tensors that PopTorch will see."""
    pieces = defaultdict(list)
    for tensor, name, _ in prepared.pieces():
        pieces[id(training.tensors[name])].append(tensor)
    optimizer = training.optimizer
    twin: Any = object.__new__(type(optimizer))
    vars(twin).update({key: copy.copy(value) for key, value in vars(optimizer).items() if not callable(value)})
    twin.state = defaultdict(dict)
    twin.param_groups = [
        {**group, "params": [tensor for parameter in group["params"] for tensor in pieces[id(parameter)]]}
        for group in optimizer.param_groups
    ]
    return twin
