"""The pipeline: torch.export, lowering to primitives, torch-mlir, then a native compiler."""

from __future__ import annotations

import torch

from hal.plugin import Request, Workspace, stage
from hal_mhlo import availability, mlir
from hal_mhlo.executable import MhloExecutable, result_kinds
from hal_mhlo.lowering.dispatch import RULES
from hal_mhlo.lowering.interpreter import Lowered, lower_graph
from hal_mhlo.options import ROUTES, Route, routes_for
from hal_mhlo.runtimes.runtime import Runtime


def lower_request(request: Request) -> Lowered:
    """The request's graph as primitives, for its route or else the first."""
    graph = request.graph(keep=[op for op in RULES if isinstance(op, torch._ops.OpOverload)])
    with stage("lower"):
        return lower_graph(graph, _route(request))


def compile_request(request: Request) -> MhloExecutable:
    """Compile for the request's route."""
    route = _route(request)
    availability.require(route.runtime)
    lowered = lower_request(request)
    with Workspace(request.timeout) as workspace:
        with stage("torch-mlir"):
            texts = {"torch": mlir.import_graph(lowered.graph)}
            needed = "stablehlo" if route.runtime == "xla" else "linalg"
            text = mlir.text_at(needed, texts, route, workspace)
            if "stablehlo.scatter" in text:  # linalg has no scatter, so IREE lowers such a program itself.
                text = texts["stablehlo"]
        with stage(route.runtime):
            runtime = _build(route, workspace, text, request, lowered) if result_kinds(lowered) else None
    with stage("weights"):
        return MhloExecutable(request, route, lowered, texts, runtime)


def _route(request: Request) -> Route:
    return ROUTES[request.route or routes_for(request.options, _device(request))[0]]


def _device(request: Request) -> str:
    return request.device.name if request.device else "cpu"


def _build(route: Route, workspace: Workspace, text: str, request: Request, lowered: Lowered) -> Runtime:
    if route.runtime == "xla":
        from hal_mhlo.runtimes.xla import XlaRuntime

        return XlaRuntime(workspace, text, _device(request))
    from hal_mhlo.runtimes.iree import IreeRuntime

    return IreeRuntime(workspace, text, result_kinds(lowered))
