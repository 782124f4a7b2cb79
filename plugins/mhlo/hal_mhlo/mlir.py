"""From a graph of primitives to MLIR text, by torch-mlir."""

from __future__ import annotations

import contextlib
import re
from pathlib import Path
from typing import Mapping

from torch import fx

from hal import CompilerCrashError, HalError
from hal.plugin import Workspace
from hal_mhlo.options import Route

_TO_BACKEND_CONTRACT = "torchdynamo-export-to-torch-backend-pipeline{{backend-legal-ops={}}}"
_PIPELINES = {
    "stablehlo": _TO_BACKEND_CONTRACT.format("aten.amax,aten.amin")
    + ",torch-backend-to-stablehlo-backend-pipeline{allow-non-finites=true}",
    "linalg": _TO_BACKEND_CONTRACT.format("aten.linear")
    + ",torch-backend-to-linalg-on-tensors-backend-pipeline{allow-non-finites=true}",
}
_STABLEHLO_TO_LINALG = "stablehlo-convert-to-signless,stablehlo-legalize-to-linalg,canonicalize"

# Prints each pass's name before it runs, so the last name is that of the pass that crashed.
_TRACE_PASSES = ["--mlir-disable-threading", "--mlir-print-ir-before-all"]


def import_graph(graph: fx.Graph, aliases: Mapping[int, int] | None = None) -> str:
    """The graph in the torch dialect, as the function `main`. `aliases` lets XLA write results over arguments."""
    from torch_mlir import ir
    from torch_mlir.dialects import torch as torch_dialect
    from torch_mlir.extras.fx_importer import FxImporter

    context = ir.Context()
    context.enable_multithreading(False)
    torch_dialect.register_dialect(context)
    importer = FxImporter(context=context)
    main = importer.import_stateless_graph(graph, func_name="main")
    if aliases:
        with context:
            marks = {i: {"tf.aliasing_output": ir.Attribute.parse(f"{result} : i32")} for i, result in aliases.items()}
            count = len(main.regions[0].blocks[0].arguments)
            main.attributes["arg_attrs"] = ir.ArrayAttr.get([ir.DictAttr.get(marks.get(i, {})) for i in range(count)])
    return str(importer.module)


def text_at(stage: str, texts: dict[str, str], route: Route, workspace: Workspace) -> str:
    """The program as "torch", "stablehlo" or "linalg". `texts` holds the first, and keeps what is made here."""
    if stage in texts:
        return texts[stage]
    if stage == "linalg" and route.lowering == "stablehlo":
        text = _optimize(workspace, text_at("stablehlo", texts, route, workspace), _STABLEHLO_TO_LINALG)
    else:
        text = _optimize(workspace, texts["torch"], _PIPELINES[stage])
    if stage == "stablehlo":  # torch-mlir leaves constants in a dialect that StableHLO's consumers do not read.
        text = text.replace("= arith.constant dense", "= stablehlo.constant dense")
    texts[stage] = text
    return text


def run_mlir_tool(workspace: Workspace, name: str, command: list[str]) -> str:
    """Run a tool built on MLIR. If it crashes, run it again to learn in which pass."""
    try:
        return workspace.run(name, command)
    except CompilerCrashError as crash:
        try:
            workspace.run(name, [*command, *_TRACE_PASSES, f"--mlir-print-ir-tree-dir={workspace.path / 'passes'}"])
        except HalError:
            with contextlib.suppress(ValueError):
                last = max((workspace.path / "passes").rglob("*.mlir"), key=_order_written)
                name_pass(crash, re.sub(r"^[0-9_]+", "", last.stem))
        raise


def name_pass(crash: CompilerCrashError, compiler_pass: str) -> None:
    """Record the pass in which a compiler crashed."""
    crash.compiler_pass = compiler_pass
    crash.message += f" in the pass {compiler_pass}"


def _order_written(dump: Path) -> tuple[int, list[int]]:
    return dump.stat().st_mtime_ns, [int(number) for number in re.findall(r"([0-9]+)_", dump.name)]


def _optimize(workspace: Workspace, text: str, pipeline: str) -> str:
    import torch_mlir._mlir_libs as libraries

    (workspace.path / "input.mlir").write_text(text)
    tool = Path(libraries.__file__).with_name("torch-mlir-opt")
    command = [str(tool), "input.mlir", f"--pass-pipeline=builtin.module({pipeline})"]
    return run_mlir_tool(workspace, "torch-mlir-opt", command)
