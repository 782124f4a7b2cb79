"""Running torch-mlir's pipelines."""

from __future__ import annotations

from pathlib import Path
from typing import Any

from torch_mlir import _mlir_libs, ir
from torch_mlir._mlir_libs import _stablehlo
from torch_mlir.dialects import torch as torch_dialect

from hal.plugin import Workspace
from hal_mhlo.mlir.crashes import run_mlir_tool
from hal_mhlo.mlir.patches import adopt_constants

PLACE = "node="
"""An operation's location may be named by this and its captured node."""

_TO_BACKEND_CONTRACT = "torchdynamo-export-to-torch-backend-pipeline{{backend-legal-ops={}}}"
_PIPELINES = {
    "stablehlo": _TO_BACKEND_CONTRACT.format("aten.amax,aten.amin")
    + ",torch-backend-to-stablehlo-backend-pipeline{allow-non-finites=true}",
    "linalg": _TO_BACKEND_CONTRACT.format("aten.linear")
    + ",torch-backend-to-linalg-on-tensors-backend-pipeline{allow-non-finites=true}",
}
_STABLEHLO_TO_LINALG = "stablehlo-convert-to-signless,stablehlo-legalize-to-linalg,canonicalize"


def new_context() -> Any:
    """torch-mlir's Python package lacks some of its own dialects, whose operations stay in the generic form."""
    context = ir.Context()
    context.enable_multithreading(False)
    context.allow_unregistered_dialects = True
    torch_dialect.register_dialect(context)
    _stablehlo.register_dialect(context)
    return context


def lower(workspace: Workspace, text: str, lowering: str, dialect: str) -> Any:
    """Run torch-mlir on a text that was imported for `lowering`, and parse the result: "stablehlo" or "linalg"."""
    pipeline = _PIPELINES[lowering] + (f",{_STABLEHLO_TO_LINALG}" if dialect != lowering else "")
    (workspace.path / "input.mlir").write_text(text)
    tool = Path(_mlir_libs.__file__).with_name("torch-mlir-opt")
    command = [str(tool), "input.mlir", f"--pass-pipeline=builtin.module({pipeline})", "--mlir-print-op-generic"]
    command += ["--mlir-print-debuginfo"] * (PLACE in text)
    module = ir.Module.parse(run_mlir_tool(workspace, "torch-mlir-opt", command), new_context())
    if dialect == "stablehlo":
        adopt_constants(module)
    return module
