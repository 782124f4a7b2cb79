"""The `ort` backend: ONNX Runtime, on each of its execution providers."""

from typing import Any, Dict, Iterator, Mapping, Optional

from pydantic import Field

from hal.plugin import Backend, Device, Executable, Options, Request, Toolchain, hookimpl, installed

__all__ = ["OrtOptions"]


class OrtOptions(Options):
    threads: Optional[int] = Field(None, ge=1, description="threads for one operator, instead of the config's")
    provider_options: Dict[str, Any] = Field(default_factory=dict, description="the execution provider's settings")


@hookimpl
def hal_backend() -> Backend:
    kinds = ("cpu", "cuda", "tensorrt", "migraphx", "openvino", "coreml", "dml")
    return Backend(
        "ort",
        "ONNX Runtime",
        options=OrtOptions,
        precisions=("float32", "tf32"),
        device_kinds=kinds,
        fallback=True,
        thread_safe=True,
        symbolic_sizes=True,
        own_threads=True,
        resident_buffers=True,
    )


@hookimpl
def hal_devices() -> Iterator[Device]:
    from hal_ort.providers import devices

    return devices()


@hookimpl
def hal_decompositions() -> Mapping[Any, Any]:
    from hal_ort.operators import DECOMPOSITIONS

    return DECOMPOSITIONS


@hookimpl
def hal_known_failures(request: Request) -> dict[str, str]:
    return {"op/signedness/bool": "ONNX cannot add booleans"}


@hookimpl
def hal_toolchain(request: Request) -> Toolchain:
    return Toolchain(installed("onnx", "onnx-ir", "onnxscript"))


@hookimpl
def hal_compile(request: Request) -> Executable:
    from hal_ort.session import Session, to_onnx

    return Session(request, to_onnx(request))


@hookimpl
def hal_load(request: Request, files: Mapping[str, bytes]) -> Executable:
    from hal_ort.session import Session

    return Session(request, files["model.onnx"])
