"""The program as text, for people and for other tools."""

from __future__ import annotations

import json

from hal.plugin import Request, Workspace
from hal_mhlo.frontend.pipeline import lower_request
from hal_mhlo.interface import Interface
from hal_mhlo.options import route_of


def emit(request: Request, stage: str) -> str:
    """The program at this stage. It takes the model's own weights, so it includes the steps that prepare them."""
    from hal_mhlo.mlir import importing, tools

    stage = "stablehlo" if stage == "mhlo" else stage
    lowering = "stablehlo" if stage == "stablehlo" else route_of(request).lowering
    graph, interface = lower_request(request, prepare=False)
    text = importing.import_graph(graph, lowering)
    if stage != "torch":
        with Workspace(request.timeout) as workspace:
            text = str(tools.lower(workspace, text, lowering, stage))
    return _header(request, interface) + text


def _header(request: Request, interface: Interface) -> str:
    """Comments that name the arguments. Names are quoted, as they are the user's text."""
    names = [weight.name.partition("model.")[2] or weight.name for weight in request.graph().weights]
    roles = [f"weight {json.dumps(names[r['weight']])}" if "weight" in r else "constant" for r in interface.resident]
    roles += [f"input {json.dumps(request.input_names[index])}" for index in interface.inputs]
    roles += ["random numbers"] * len(interface.draws or ())
    lines = [f"// %arg{index}: {role}\n" for index, role in enumerate(roles)]
    if interface.checks:
        count = len(interface.checks)
        lines.append(f"// The last result holds {count} checks, such as of index ranges: 0 is a failure.\n")
    return "".join(lines)
