"""The files that -o names."""

from __future__ import annotations

import contextlib
import os
import re
from pathlib import Path
from typing import Any

import safetensors.torch
import torch
from torch import Tensor

from hal.errors import ArtifactError
from hal.frontend.tree import Flattener, paths
from hal.store.folder import copy_access


def check_output(output: Path) -> None:
    """Raise if the file cannot be written, before the work rather than after it."""
    if output.is_dir() or not output.parent.is_dir():
        problem = "it is a folder" if output.is_dir() else f"there is no folder {output.parent}"
        raise ArtifactError(f"{output} cannot be written: {problem}", help="give -o a file in an existing folder")


def write_output(output: Path, content: bytes) -> None:
    """Write atomically: an earlier file stays intact until the new one is complete."""
    destination = output.resolve()
    partial = destination.with_name(f".{destination.name}.{os.getpid()}.partial")
    try:
        if output.exists() and not output.is_file():  # A pipe or a device must not be replaced.
            output.write_bytes(content)
        else:
            with partial.open("wb") as stream:
                if destination.exists():
                    copy_access(destination.stat(), partial)
                stream.write(content)
            partial.replace(destination)
    except OSError as error:
        raise ArtifactError(f"{output} cannot be written: {error.strerror}", help="give -o another path") from error
    finally:
        with contextlib.suppress(OSError):
            partial.unlink()


def named_tensors(result: Any) -> dict[str, Tensor]:
    """A result's tensors, by field or key, such as "logits"; or else as "output", "output.0" and so on."""
    flattener = Flattener()
    places = [path for path, node in paths(flattener.visit(result), "output") if node.kind == "tensor"]
    named: dict[str, Tensor] = {}
    for place, tensor in zip(places, flattener.tensors):
        name = re.sub(r"^output\.(?!\d)", "", re.sub(r"\['?(.*?)'?\]", r".\1", place))
        # A model's output object has each field twice, as an item and as an attribute.
        named[name if named.get(name, tensor) is tensor else place] = tensor
    return named


def as_safetensors(tensors: dict[str, Tensor]) -> bytes:
    """The tensors as a safetensors file. Complex numbers become pairs, in a new last dimension."""
    real = {name: torch.view_as_real(t) if t.is_complex() else t for name, t in tensors.items()}
    return safetensors.torch.save({n: t.cpu().clone(memory_format=torch.contiguous_format) for n, t in real.items()})
