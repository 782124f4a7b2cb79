"""The pipeline: torch.export, lowering to primitives, torch-mlir, then a native compiler."""

from __future__ import annotations

import functools
from typing import Any, Callable, Mapping

from hal.plugin import Background, Request, Workspace, stage
from hal_mhlo import availability
from hal_mhlo.executable import MhloExecutable
from hal_mhlo.interface import Interface
from hal_mhlo.lowering.control import control
from hal_mhlo.lowering.interpreter import lower_request
from hal_mhlo.lowering.tracing import aten
from hal_mhlo.options import device_of, route_of
from hal_mhlo.runtimes.runtime import runtime_class
from hal_mhlo.runtimes.schedule import NO_CODE, Code, Schedule

_BEGUN = "programs that were begun"
_SEGMENT, _SELDOM_SEGMENT = 2**30, 2**24
"""The least that a segment reads, as each costs a call 0.1 to 1.2 ms; and the least in a program that runs seldom."""


def compile_request(request: Request) -> MhloExecutable:
    """Compile for the request's route, or finish what `begin_request` began."""
    if begun := request.shared.get(_BEGUN, {}).pop(_identity(request), None):
        interface, background = begun
        with stage(route_of(request).runtime):
            code = background.result()
    else:
        interface, build = _lowered(request)
        with Workspace(request.timeout) as workspace:
            code = build(workspace)
    return _start(request, interface, code)


def begin_request(request: Request) -> Callable[[], None]:
    """Lower it now, and have the native tools run beside whatever comes next. The result drops that work."""
    interface, build = _lowered(request)
    begun, background = request.shared.setdefault(_BEGUN, {}), Background("the compiler", request.timeout, build)
    begun[_identity(request)] = interface, background

    def drop() -> None:
        begun.pop(_identity(request), None)
        background.cancel()

    return drop


def load_request(request: Request, files: Mapping[str, bytes]) -> MhloExecutable:
    """Restore what `MhloExecutable.save` gave."""
    availability.require(route_of(request).runtime)
    interface = Interface.from_files(dict(files))
    if interface.draws is None:
        interface.draws = lower_request(request)[1].draws
    return _start(request, interface, Code.from_files(files))


def _identity(request: Request) -> Any:
    return request.graph(), request.route


def _lowered(request: Request) -> tuple[Interface, Callable[[Workspace], Code]]:
    """The work in Python; and a function for the rest, which is nearly all in child processes."""
    route = route_of(request)
    availability.require(route.runtime)
    from hal_mhlo.mlir import importing  # Loading a saved program does without torch-mlir.

    graph, interface = lower_request(request)
    if not interface.returned():
        return interface, lambda workspace: NO_CODE
    with stage("torch-mlir"):
        aliases = interface.positions(request.carried) if route.runtime == "xla" else {}
        least_bytes = _SELDOM_SEGMENT if request.runs_seldom else _SEGMENT
        texts, schedule = importing.import_segments(graph, route.lowering, aliases, least_bytes)
    # linalg has no scatter and no control flow, so IREE lowers a program with those itself.
    beyond_linalg = any(node.target in (aten.index_put.default, control) for node in graph.nodes)
    dialect = route.lowering if route.runtime == "xla" or beyond_linalg else "linalg"
    return interface, functools.partial(_native_code, request, texts, schedule, dialect)


def _native_code(request: Request, texts: list[str], schedule: Schedule, dialect: str, workspace: Workspace) -> Code:
    from hal_mhlo.mlir import tools

    route = route_of(request)
    with stage("torch-mlir"):
        modules = [tools.lower(workspace, text, route.lowering, dialect) for text in texts]
    with stage(route.runtime):
        return Code(runtime_class(route.runtime).build(workspace, modules, device_of(request)), schedule)


def _start(request: Request, interface: Interface, code: Code) -> MhloExecutable:
    with stage("weights"):
        runtime = runtime_class(route_of(request).runtime)
        return MhloExecutable(
            request, interface, runtime(code, device_of(request), interface.returned()) if any(code.parts) else None
        )
