"""A compiled program with its weights."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any, Mapping, Sequence

import torch
from torch import Tensor

from hal import InputError
from hal.plugin import Executable, Request
from hal_mhlo.checks import Flags, Pending, bounded, failure, merged, raise_first_failure
from hal_mhlo.devices.listing import machine_of
from hal_mhlo.emitting import emit
from hal_mhlo.interface import Interface
from hal_mhlo.lowering.tracing import from_machine_type, machine_typed
from hal_mhlo.options import route_of
from hal_mhlo.resident import upload_resident
from hal_mhlo.runtimes.runtime import Runtime, runtime_class
from hal_mhlo.runtimes.schedule import Code


@dataclass(slots=True, eq=False)
class _Handle:
    buffer: Any
    """None for an empty tensor."""
    like: Tensor
    """A meta tensor with the shape and dtype that the model sees."""
    stays: bool
    """Whether the tensor was on the runtime's GPU, and so is downloaded to there."""
    place: Any
    pending: Pending = ()
    """The checks that must pass before the value may be read."""


class MhloExecutable(Executable):
    """Runs native code. It keeps no graph, but only what a call needs."""

    def __init__(self, request: Request, interface: Interface, code: Code) -> None:
        self._interface, self._code = interface, code
        self._runtime: Runtime
        self._place: Any = None
        """The kind of runtime, the device and the threads. Only programs that agree in these share buffers."""
        self._resident: list[Any] = []
        """The buffers of the weights and constants."""
        self._on_cpu = machine_of(request).kind == "cpu"
        self._inputs, self._draws = interface.inputs, interface.draws or ()
        self._handle_results = {*(result for _, result in request.carried), *request.resident_results}
        self._for_host = request.resident_results if request.generates else ()
        """The picked tokens."""
        self._has_handles = bool(request.resident_inputs or self._handle_results)
        tensors = [like for index, like in enumerate(interface.results) if index not in self._handle_results]
        self._is_awaited = not self._handle_results or any(like.numel() for like in tensors)
        """Whether a run returns tensors, and not only handles."""
        self._atomic = request.carried if request.atomic else None
        self._recovered: list[_Handle] = []
        self._flags_like = interface.returned()[-1] if interface.checks else None
        direct = all(result.numel() and machine_typed(result) is result for result in interface.results)
        ordinary = [index for index, tensor in enumerate(request.inputs or ()) if machine_typed(tensor) is tensor]
        taken = len(request.inputs or ()) == len(ordinary) and self._inputs == ordinary
        self._is_direct = direct and taken and not (self._draws or self._has_handles)
        """Whether a call's tensors are exactly the program's inputs and results, but for any flags."""
        graph = request.graph()
        self._weights = graph.weights
        self._sources = graph.places({check.node for check in interface.checks if check.node})
        self.refresh(request)

    def run(self, inputs: Sequence[Any]) -> Sequence[Any]:
        if self._is_direct:
            tensors = self._runtime.execute(self._resident, inputs)
            return tensors if self._flags_like is None else self._checked(tensors)
        arguments = [inputs[index] for index in self._inputs] + [draw().contiguous() for draw in self._draws]
        if self._has_handles:
            return self._run_with_handles(inputs, arguments)
        tensors = self._runtime.execute(self._resident, [*map(machine_typed, arguments)])
        computed = iter(tensors if self._flags_like is None else self._checked(tensors))
        return [
            from_machine_type(next(computed), like.dtype) if like.numel() else _empty(like)
            for like in self._interface.results
        ]

    def _checked(self, tensors: list[Tensor]) -> list[Tensor]:
        """The results, without the flags that come last. Reading those waits for the run."""
        if not all(flags := tensors.pop().tolist()):
            raise failure(flags, self._interface.checks, self._sources)
        return tensors

    def _run_with_handles(self, inputs: Sequence[Any], arguments: list[Any]) -> list[Any]:
        runtime, gpu = self._runtime, self._runtime.torch_device
        pending = merged([each.pending for each in inputs if type(each) is _Handle and each.pending])
        if self._atomic is not None:  # An earlier run's failure must be known before the state is written over.
            self._check_or_keep(pending, [inputs[index] for index, _ in self._atomic])

        tensors = [machine_typed(each) for each in arguments if type(each) is not _Handle]
        uploaded = iter(runtime.upload_inputs(tensors, self._is_awaited))
        buffers = [self._buffer(each) if type(each) is _Handle else next(uploaded) for each in arguments]
        outputs = runtime.execute_buffers(self._resident + buffers)
        if self._flags_like is not None:
            pending = (*pending, Flags(outputs.pop(), self._flags_like, self._interface.checks, self._sources))

        defers = not self._is_awaited and self._atomic is None
        unchecked = bounded(pending, runtime) if defers else ()
        stays = gpu is not None and any(arg.stays if type(arg) is _Handle else arg.device == gpu for arg in arguments)
        computed, results = iter(outputs), list[Any]()
        for index, like in enumerate(self._interface.results):
            buffer = next(computed) if like.numel() else None
            if index in self._handle_results:
                results.append(_Handle(buffer, like, stays and index not in self._for_host, self._place, unchecked))
            else:
                results.append(self._download(buffer, like, stays, last_use=True))
        if not defers:  # Where a check fails, an atomic program gives back the state that it took.
            self._check_or_keep(pending, [results[index] for _, index in self._atomic or ()])
        return results

    def put(self, tensor: Tensor) -> _Handle:
        buffer = self._runtime.upload_copy(machine_typed(tensor).contiguous()) if tensor.numel() else None
        stays = tensor.device == self._runtime.torch_device
        return _Handle(buffer, torch.empty_like(tensor, device="meta"), stays, self._place)

    def get(self, handle: _Handle) -> Tensor:
        raise_first_failure(handle.pending, self._runtime)
        return self._download(handle.buffer, handle.like, handle.stays)

    def peek(self, handle: _Handle) -> Tensor | None:
        raise_first_failure(handle.pending, self._runtime)
        tensor = None if handle.buffer is None else self._runtime.peek(handle.buffer)
        return None if tensor is None else from_machine_type(tensor, handle.like.dtype)

    def recover(self, handles: Sequence[_Handle]) -> Sequence[_Handle] | None:
        recovered, self._recovered = self._recovered, []
        return recovered or None

    def takes_handles_of(self, other: Executable) -> bool:
        return isinstance(other, MhloExecutable) and other._place == self._place

    def refresh(self, request: Request) -> bool:
        kind, machine = runtime_class(route_of(request).runtime), machine_of(request)
        if self._place != (place := (kind, request.device, machine.threads)):
            self._runtime = kind(self._code, machine, self._interface.returned())
            self._place, self._resident = place, []
        self._resident = upload_resident(request, self._interface, self._weights, self._runtime, place, self._on_cpu)
        return True

    def ir(self, request: Request, stage: str) -> str:
        return emit(request, stage)

    def profile(self, request: Request) -> Mapping[str, float] | None:
        if route_of(request).runtime != "xla" or not self._on_cpu or not any(self._code.parts):
            return None
        from hal_mhlo.profiling import profile

        return profile(request, MhloExecutable)

    def save(self) -> Mapping[str, bytes]:
        return {**self._interface.to_files(), **self._code.to_files()}

    def close(self) -> None:
        """A run that is still on an accelerator holds its own code and buffers until it ends."""
        vars(self).pop("_runtime", None)
        self._resident = []

    def _buffer(self, handle: _Handle) -> Any:
        is_own = handle.place == self._place  # If not, the threads have changed since the handle was made.
        return (handle if is_own else self.put(self.get(handle))).buffer

    def _download(self, buffer: Any, like: Tensor, stays: bool, last_use: bool = False) -> Tensor:
        if buffer is None:
            return _empty(like)
        return from_machine_type(self._runtime.download(buffer, machine_typed(like), last_use, stays), like.dtype)

    def _check_or_keep(self, pending: Pending, state: list[_Handle]) -> None:
        """Raise if a check has failed, and keep `state` for `recover`."""
        try:
            raise_first_failure(pending, self._runtime)
        except InputError:
            self._recovered = state
            raise


def _empty(like: Tensor) -> Tensor:
    return torch.empty(like.shape, dtype=like.dtype)
