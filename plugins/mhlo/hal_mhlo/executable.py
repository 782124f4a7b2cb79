"""A compiled program with its weights."""

from __future__ import annotations

from typing import Any, Iterator, Mapping, NamedTuple, NoReturn, Sequence

import torch
from torch import Tensor

from hal import InputError
from hal.plugin import Executable, IndexRangeError, Request
from hal_mhlo.devices.listing import machine_of
from hal_mhlo.emitting import emit
from hal_mhlo.interface import Interface
from hal_mhlo.lowering.tracing import from_machine_type, machine_typed
from hal_mhlo.options import route_of
from hal_mhlo.resident import resident_buffers
from hal_mhlo.runtimes.runtime import Runtime, runtime_class
from hal_mhlo.runtimes.schedule import Code


class _Handle(NamedTuple):
    buffer: Any
    like: Tensor
    """A meta tensor with the shape and dtype that the model sees."""
    stays: bool
    """Whether its tensor was on the runtime's GPU, and so comes back there."""
    place: Any


class MhloExecutable(Executable):
    """Runs native code. It keeps no graph, but only what a call needs."""

    def __init__(self, request: Request, interface: Interface, code: Code) -> None:
        self._interface, self._code = interface, code
        self._runtime: Runtime | None = None
        """None if every result is empty."""
        self._place: Any = None
        """The kind of runtime, the device and the threads. A buffer serves only programs of its own place."""
        self._resident: list[Any] = []
        self._on_cpu = machine_of(request).kind == "cpu"
        self._inputs, self._draws = interface.inputs, interface.draws or ()
        direct = all(result.numel() and machine_typed(result) is result for result in interface.results)
        ordinary = [index for index, tensor in enumerate(request.inputs or ()) if machine_typed(tensor) is tensor]
        taken = len(request.inputs or ()) == len(ordinary) and self._inputs == ordinary
        self._is_direct = direct and taken and not (self._draws or interface.checks or request.carried)
        """Whether a call's tensors are exactly the program's inputs and results."""
        self._handles, kept = {result for _, result in request.carried}, interface.positions(request.carried).values()
        self._downloads = [(index, like) for index, like in enumerate(interface.returned()) if index not in kept]
        self._atomic = [result for _, result in request.carried if request.atomic]
        self._recovered: list[_Handle] = []
        graph = request.graph()
        self._weights = graph.weights
        self._sources = graph.places({check.node for check in interface.checks if check.node})
        self.refresh(request)

    def run(self, inputs: Sequence[Any]) -> Sequence[Any]:
        runtime = self._runtime
        if self._is_direct and runtime is not None:
            return runtime.execute(self._resident, inputs)
        fresh = [inputs[index] for index in self._inputs] + [draw().contiguous() for draw in self._draws]
        gpu = runtime and runtime.torch_device
        stays = gpu is not None and any(each.stays if type(each) is _Handle else each.device == gpu for each in fresh)
        if runtime is None:
            results: list[Any] = []
        elif not self._handles:
            results = runtime.execute(self._resident, [*map(machine_typed, fresh)])
        else:
            buffers = [
                self._own(each) if type(each) is _Handle else runtime.upload(machine_typed(each)) for each in fresh
            ]
            results = runtime.execute_buffers(self._resident + buffers)
            for index, like in self._downloads:
                results[index] = runtime.download(results[index], like, last_use=True, stays=stays)
        flags = results.pop().tolist() if self._interface.checks else []
        computed, handles = iter(results), self._handles
        results = [
            _Handle(next(computed), like, stays, self._place) if index in handles else _result(computed, like)
            for index, like in enumerate(self._interface.results)
        ]
        if not all(flags):
            self._recovered = [results[index] for index in self._atomic]
            self._fail(flags)
        return results

    def put(self, tensor: Tensor) -> _Handle:
        assert self._runtime is not None
        buffer = self._runtime.upload_copy(machine_typed(tensor).contiguous())
        return _Handle(
            buffer, torch.empty_like(tensor, device="meta"), tensor.device == self._runtime.torch_device, self._place
        )

    def get(self, handle: _Handle) -> Tensor:
        assert self._runtime is not None
        tensor = self._runtime.download(handle.buffer, machine_typed(handle.like), stays=handle.stays)
        return from_machine_type(tensor, handle.like.dtype)

    def peek(self, handle: _Handle) -> Tensor | None:
        tensor = self._runtime.peek(handle.buffer) if self._runtime else None
        return None if tensor is None else from_machine_type(tensor, handle.like.dtype)

    def recover(self, handles: Sequence[_Handle]) -> Sequence[_Handle] | None:
        """Where a check fails, an atomic program gives back the state that it took."""
        recovered, self._recovered = self._recovered, []
        return recovered or None

    def takes_handles_of(self, other: Executable) -> bool:
        return isinstance(other, MhloExecutable) and other._place == self._place

    def refresh(self, request: Request) -> bool:
        kind, machine = runtime_class(route_of(request).runtime), machine_of(request)
        if self._place != (place := (kind, request.device, machine.threads)):
            self._runtime = kind(self._code, machine, self._interface.returned()) if any(self._code.parts) else None
            self._place, self._resident = place, []
        if runtime := self._runtime:
            self._resident = resident_buffers(request, self._interface, self._weights, runtime, place, self._on_cpu)
        return True

    def ir(self, request: Request, stage: str) -> str:
        return emit(request, stage)

    def profile(self, request: Request) -> Mapping[str, float] | None:
        if route_of(request).runtime != "xla" or not self._on_cpu or self._runtime is None:
            return None
        from hal_mhlo.profiling import profile

        return profile(request, MhloExecutable)

    def save(self) -> Mapping[str, bytes]:
        return {**self._interface.to_files(), **self._code.to_files()}

    def close(self) -> None:
        self._runtime, self._resident = None, []

    def _own(self, handle: _Handle) -> Any:
        """Its buffer; or a copy, if the threads have changed since it was made."""
        return (handle if handle.place == self._place else self.put(self.get(handle))).buffer

    def _fail(self, flags: list[int]) -> NoReturn:
        check = self._interface.checks[flags.index(0)]
        raise (IndexRangeError if check.is_index else InputError)(
            check.message,
            notes=[self._sources[check.node]] if check.node in self._sources else [],
            help="check the inputs' values: eager PyTorch refuses them too",
        )


def _result(computed: Iterator[Tensor], like: Tensor) -> Tensor:
    return from_machine_type(next(computed), like.dtype) if like.numel() else torch.empty(like.shape, dtype=like.dtype)
