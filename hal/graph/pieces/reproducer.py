"""A folder with which someone else can reproduce a fault."""

from __future__ import annotations

import copy
import json
import os
import platform
import shlex
import shutil
import tempfile
import textwrap
from importlib import metadata
from pathlib import Path

import torch
from safetensors.torch import save_file

from hal.contract.request import Request
from hal.graph.pieces.bisection import Fault

_COMMAND = "hal compile model.py:Model --config hal.json --input inputs.safetensors"
_HEADER = """from math import inf, nan
import math
import operator

import torch
from torch import device


class Model(torch.nn.Module):
"""


def write_reproducer(fault: Fault, request: Request) -> str:
    """Write a new folder under HAL_DEBUG_DIR, or else the current folder. Returns the command that runs it."""
    parent = Path(os.environ.get("HAL_DEBUG_DIR") or ".").resolve()
    parent.mkdir(parents=True, exist_ok=True)
    folder = Path(tempfile.mkdtemp(prefix="hal-debug-", dir=parent))
    try:
        graph = copy.deepcopy(fault.piece.graph.module.graph)
        names = [f"input_{number}" for number in range(len(fault.arguments))]
        for node, name in zip(graph.find_nodes(op="placeholder"), names):  # Their own names come from the user's model.
            node.name = node.target = name
        source = graph.python_code("self").src
        (folder / "model.py").write_text(_HEADER + textwrap.indent(source[source.index("def forward") :], "    "))
        tensors = [tensor.cpu().clone(memory_format=torch.contiguous_format) for tensor in fault.arguments]
        save_file(dict(zip(names, tensors)), str(folder / "inputs.safetensors"))
        config = request.config.model_dump(include={"backend", "device", "options", "rtol", "atol", "timeout"})
        (folder / "hal.json").write_text(json.dumps({**config, "route": request.route}, indent=2, default=str))
        packages = {str(package.name): package.version for package in metadata.distributions()}
        versions = {
            "python": platform.python_version(),
            "platform": platform.platform(),
            **dict(sorted(packages.items())),
        }
        (folder / "versions.json").write_text(json.dumps(versions, indent=2))
        (folder / "reproduce.sh").write_text(f'#!/bin/sh\ncd "$(dirname "$0")" && exec {_COMMAND}\n')
        (folder / "reproduce.sh").chmod(0o755)
    except BaseException:
        shutil.rmtree(folder, ignore_errors=True)
        raise
    return f"sh {shlex.quote(str(folder / 'reproduce.sh'))}"
