"""Running one of mhlo's kernels without XLA, on buffers whose ends cannot be passed unnoticed."""

import ctypes
import mmap

import torch

from hal_mhlo.kernels import llvm

_TASK = ctypes.CFUNCTYPE(None, ctypes.c_void_p, ctypes.c_int64)


def fenced(tensor):
    """A copy that ends where readable memory does."""
    room = tensor.nbytes + -tensor.nbytes % mmap.PAGESIZE
    memory = torch.frombuffer(mmap.mmap(-1, room + mmap.PAGESIZE), dtype=torch.uint8)
    memory[:room] = 255  # As floats, NaN.
    assert ctypes.CDLL(None).mprotect(ctypes.c_void_p(memory.data_ptr() + room), mmap.PAGESIZE, 0) == 0
    return memory[room - tensor.nbytes : room].view(tensor.dtype).view(tensor.shape).copy_(tensor)


def run_kernel(spec, cpu, operands, like):
    """Its tasks run last to first, since threads keep no order."""
    library = llvm.Library(llvm.machine_code(llvm.kernel_module([(spec, len(operands))], cpu)))
    buffers = [*map(fenced, [*operands, torch.full(like.shape, -77, dtype=like.dtype)])]
    addresses = torch.tensor([buffer.data_ptr() for buffer in buffers])
    function, tasks = (ctypes.c_int64 * 2).from_address(library.address(0))
    for task in reversed(range(tasks)):
        _TASK(function)(addresses.data_ptr(), task)
    return buffers[-1].clone()
