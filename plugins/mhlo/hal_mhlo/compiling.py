"""The pipeline: torch.export, lowering to primitives, torch-mlir, then a native compiler."""

from __future__ import annotations

from typing import Mapping

from hal.plugin import Request, Workspace, stage
from hal_mhlo import availability
from hal_mhlo.executable import MhloExecutable
from hal_mhlo.interface import Interface
from hal_mhlo.lowering.control import control
from hal_mhlo.lowering.interpreter import lower_request
from hal_mhlo.lowering.tracing import aten
from hal_mhlo.options import device_of, route_of
from hal_mhlo.runtimes.runtime import runtime_class


def compile_request(request: Request) -> MhloExecutable:
    """Compile for the request's route."""
    route = route_of(request)
    availability.require(route.runtime)
    from hal_mhlo.mlir import importing, tools  # Loading a saved program does without torch-mlir.

    graph, interface = lower_request(request)
    if not interface.returned():
        return _start(request, interface, b"")
    with Workspace(request.timeout) as workspace:
        with stage("torch-mlir"):
            aliases = interface.positions(request.carried) if route.runtime == "xla" else None
            text = importing.import_graph(graph, route.lowering, aliases)
            # linalg has no scatter and no control flow, so IREE lowers a program with those itself.
            beyond_linalg = any(node.target in (aten.index_put.default, control) for node in graph.nodes)
            dialect = route.lowering if route.runtime == "xla" or beyond_linalg else "linalg"
            module = tools.lower(workspace, text, route.lowering, dialect)
        with stage(route.runtime):
            code = runtime_class(route.runtime).build(workspace, module, device_of(request))
    return _start(request, interface, code)


def load_request(request: Request, files: Mapping[str, bytes]) -> MhloExecutable:
    """Restore what `MhloExecutable.save` gave."""
    availability.require(route_of(request).runtime)
    interface = Interface.from_files(dict(files))
    if interface.draws is None:
        interface.draws = lower_request(request)[1].draws
    return _start(request, interface, files["code"])


def _start(request: Request, interface: Interface, code: bytes) -> MhloExecutable:
    with stage("weights"):
        runtime = runtime_class(route_of(request).runtime)
        return MhloExecutable(
            request, interface, runtime(code, device_of(request), interface.returned()) if code else None
        )
