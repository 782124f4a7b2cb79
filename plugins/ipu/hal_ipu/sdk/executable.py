"""The plan, run by PopTorch."""

from __future__ import annotations

import tempfile
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import Any, Callable, Iterator, Mapping, Sequence

import torch
from torch import Tensor

from hal.plugin import Executable, Request, Training, stage
from hal_ipu.availability import import_poptorch, usable_ipus
from hal_ipu.config.settings import device_of
from hal_ipu.running.prepared import Prepared
from hal_ipu.sdk.blocks import annotate
from hal_ipu.sdk.caches import Handle
from hal_ipu.sdk.captured import Captured
from hal_ipu.sdk.failures import translating
from hal_ipu.sdk.optimizer import DeviceOptimizer
from hal_ipu.sdk.options import poptorch_options
from hal_ipu.sdk.turns import Turn

_EXECUTABLE = "executable.popef"


class PopTorchExecutable(Executable):
    """One PopTorch executor."""

    def __init__(self, request: Request, saved: Mapping[str, bytes] | None = None) -> None:
        poptorch, device = import_poptorch(), device_of(request)
        modes = poptorch.MatMulSerializationMode
        self._prepared = prepared = Prepared(
            request,
            lambda left, right, mode, factor: poptorch.serializedMatMul(left, right, getattr(modes, mode), factor),
        )
        self._captured = Captured(poptorch, request, prepared)
        self._source, self._training, self._device = request.config.source, request.training, device
        self._input_names = self._captured.streamed(request.input_names)
        self._has_state = False
        """Whether the device has the newest weights and optimizer state."""
        ipus = prepared.plan.reserved_ipus if device == "ipu" else 0
        self._turn = Turn(ipus, request.lasting.setdefault(Turn, object()), self._detach)
        self._scratch = tempfile.TemporaryDirectory(prefix="hal-")
        self._executor: Any = None
        try:
            with stage("poptorch"), translating(prepared.plan, self._source, building=True):
                self._executor = self._wrap(poptorch, request)
                with self._turn.taken(lambda: self._build(request, saved), usable_ipus):
                    pass
        except BaseException:
            self.close()
            raise

    def run(self, inputs: Sequence[Any]) -> Sequence[Any]:
        captured, prepared = self._captured, self._prepared
        tensors = prepared.sent(captured.streamed(inputs), self._input_names)
        with self._on_device():
            if self._training is not None:
                self._before_step(self._training)
            if captured.kept:
                captured.cache.load([inputs[place] for place, _ in captured.kept], self._executor)
            results = list(self._executor(*tensors))
            self._has_state = True
            handles = dict(zip((result for _, result in captured.kept), captured.cache.advanced()))
        for index in sorted(handles):
            results.insert(index, torch.empty(0))
        return [handles.get(index, result) for index, result in enumerate(prepared.received(results))]

    def put(self, tensor: Tensor) -> Any:
        return Handle(tensor.clone()) if self._captured.kept and tensor.is_floating_point() else tensor

    def get(self, handle: Any) -> Tensor:
        if not isinstance(handle, Handle):
            return super().get(handle)
        if handle.tensor is None:
            with self._turn.lock, translating(self._prepared.plan, self._source, building=False):
                self._captured.cache.evict(self._executor)
        assert handle.tensor is not None
        return handle.tensor.clone()

    def read_weights(self) -> Mapping[str, Tensor]:
        if self._training is None or not self._has_state:
            return {}
        self._if_attached(self._executor.copyWeightsToHost)  # Detaching has copied them.
        return self._prepared.changes_from(self._training.tensors)

    def release_optimizer(self) -> Mapping[str, Mapping[str, Any]]:
        had_state, self._has_state = self._has_state, False
        if self._training is None or not had_state:
            return {}
        with self._turn.lock, translating(self._prepared.plan, self._source, building=False):
            return self._optimizer.download(self._training)

    def refresh(self, request: Request) -> bool:
        if not self._prepared.has_constants_of(request.model):
            return False
        self._training = request.training
        if self._training is None:  # A step takes the weights itself.
            with self._turn.lock:
                self._if_attached(lambda: self._captured.cache.evict(self._executor))
                self._prepared.point_at(request.model)
                if self._captured.kept:
                    self._prepared.make_private()
                self._if_attached(self._executor.copyWeightsToDevice)  # Attaching would copy them.
        return True

    def save(self) -> Mapping[str, bytes]:
        if self._device == "model":  # The IPU Model has no executable to export.
            return {}
        with tempfile.TemporaryDirectory(prefix="hal-") as folder:
            file = Path(folder, _EXECUTABLE)
            with self._turn.lock, translating(self._prepared.plan, self._source, building=False):
                self._executor.save(str(file), export_model=False)
            return {_EXECUTABLE: file.read_bytes()}

    def close(self) -> None:
        with self._turn.lock:
            executor, self._executor = self._executor, None
            with ExitStack() as stack:
                stack.callback(self._scratch.cleanup)
                stack.callback(self._turn.give_up)
                if executor is not None:
                    stack.callback(executor.destroy)
                    if executor.isAttachedToDevice():  # Destroying leaves that to Python's count of references.
                        executor.detachFromDevice()

    def _wrap(self, poptorch: Any, request: Request) -> Any:
        prepared, captured = self._prepared, self._captured
        options = poptorch_options(poptorch, prepared.plan, self._device, request.config.cache, self._scratch.name)
        annotate(poptorch, prepared.plan, prepared.model)
        if self._training is not None:
            prepared.copy_from(self._training.tensors)
            self._optimizer = DeviceOptimizer(poptorch, self._training, prepared, captured)
            return poptorch.trainingModel(captured, options, self._optimizer.twin)
        if captured.kept:  # Reading the cache back writes to the weights too.
            prepared.make_private()
            options.updatableNamedBuffers([name for name, _ in captured.cache.named_buffers("cache")])
        return poptorch.inferenceModel(captured, options)

    def _build(self, request: Request, saved: Mapping[str, bytes] | None) -> None:
        if saved is None:  # Capture looks at no value, and a saved executable holds the inputs that it was given.
            examples = self._prepared.sent(self._captured.streamed(request.inputs or ()), self._input_names)
            self._executor.compile(*(torch.zeros(each.shape, dtype=each.dtype) for each in examples))
        else:
            file = Path(self._scratch.name, _EXECUTABLE)
            file.write_bytes(saved[_EXECUTABLE])
            self._executor.loadExecutable(str(file))

    def _before_step(self, training: Training) -> None:
        if not self._has_state:
            self._prepared.copy_from(training.tensors, keeps_precision=True)
            self._executor.copyWeightsToDevice()
            self._optimizer.upload(training, self._executor)
        self._optimizer.follow(training, self._executor)

    @contextmanager
    def _on_device(self) -> Iterator[None]:
        with translating(self._prepared.plan, self._source, building=False), self._turn.taken(
            self._attach, usable_ipus
        ):
            yield

    def _if_attached(self, action: Callable[[], object]) -> None:
        with self._turn.lock, translating(self._prepared.plan, self._source, building=False):
            if self._executor.isAttachedToDevice():
                action()

    def _attach(self) -> None:
        if not self._executor.isAttachedToDevice():
            self._executor.attachToDevice()

    def _detach(self) -> None:
        if self._executor.isAttachedToDevice():
            self._captured.cache.evict(self._executor)
            self._executor.detachFromDevice()
