"""ONNX Runtime's execution providers as devices. It lists those that were built in, whether or not they load."""

import functools
import sys
from typing import Iterator

import onnxruntime

from hal import HalError
from hal.plugin import Device, Workspace, probe_seconds

CPU, CUDA = "CPUExecutionProvider", "CUDAExecutionProvider"
_GPU_BUILD = "in the place of onnxruntime, with NVIDIA's driver: pip install 'onnxruntime-gpu[cuda,cudnn]'"
_START = """
import sys, onnx.parser, onnxruntime
onnxruntime.preload_dlls()
model = onnx.parser.parse_model('<ir_version: 8, opset_import: ["": 17]> g (float[1] x) => (float[1] y) { y = Abs(x) }')
session = onnxruntime.InferenceSession(model.SerializeToString(), providers=sys.argv[1:], enable_fallback=False)
sys.exit(sys.argv[1] not in session.get_providers())
"""


def devices() -> Iterator[Device]:
    """CUDA comes before TensorRT, which lowers precision. Azure's provider only calls a remote service."""
    providers = [name for name in onnxruntime.get_available_providers() if not name.startswith("Azure")]
    yield from map(_device, sorted(providers, key=lambda name: name != CUDA))
    if CUDA not in providers:
        yield Device("cuda", "unavailable", "this build of ONNX Runtime has no CUDA provider", _GPU_BUILD)


@functools.lru_cache(maxsize=None)
def _device(provider: str) -> Device:
    name = provider.removesuffix("ExecutionProvider").lower()
    try:
        if provider != CPU:
            with Workspace(probe_seconds() * 0.4) as workspace:
                workspace.run(provider, [sys.executable, "-P", "-c", _START, provider])
    except HalError as error:
        reason = "\n".join([f"it does not start: {error.message}", *error.notes])[:600]
        return Device(name, "unavailable", reason, "install its driver and libraries", provider)
    return Device(name, description=provider)
