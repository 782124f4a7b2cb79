"""The manifest of an artifact, as docs/artifacts.md describes it."""

from __future__ import annotations

import hashlib
import json
from typing import TYPE_CHECKING, Any, Dict, List, Literal, NamedTuple, Optional, Tuple

from pydantic import BaseModel, ConfigDict

if TYPE_CHECKING:
    from torch import Tensor

FORMAT = "hal-artifact"
VERSION = 1


class _Record(BaseModel):
    model_config = ConfigDict(extra="forbid")


class TensorRecord(_Record):
    """One of the model's tensors. Tied ones have the same `key` in the weights file."""

    key: str
    kind: Literal["parameter", "frozen", "buffer", "attribute"]
    complex: bool = False


class ModelRecord(_Record):
    """What a call needs to know of the model."""

    name: str
    parameters: List[Tuple[str, str, Any]]
    """Of forward: name, kind and default."""
    tensors: Dict[str, TensorRecord]
    state: List[str]
    mutating: bool
    pickle: Optional[str] = None


class VariantRecord(_Record):
    """One compiled signature. `graph`, and the values of `native`, name files."""

    signature: Any
    layout: Dict[str, Any]
    report: Dict[str, Any]
    graph: Optional[str] = None
    constants: List[TensorRecord] = []
    native: Dict[str, str] = {}


class Manifest(_Record):
    """All but the format, the list of files and the checksum, which the folder adds."""

    config: Dict[str, Any]
    versions: Dict[str, str]
    target: str
    model: ModelRecord
    variants: List[VariantRecord]


class Bundle(NamedTuple):
    """An artifact in memory."""

    manifest: Manifest
    files: dict[str, bytes]
    tensors: dict[str, Tensor]


def add_file(files: dict[str, bytes], name: str, content: bytes) -> str:
    """Add a file under a name that follows its content, and return that name."""
    name = f"{hashlib.sha256(content).hexdigest()[:16]}-{name}"
    files[name] = content
    return name


def checksum(document: dict[str, Any]) -> str:
    """Of a manifest's content, however it is laid out."""
    content = {key: value for key, value in document.items() if key != "checksum"}
    return hashlib.sha256(json.dumps(content, sort_keys=True, separators=(",", ":")).encode()).hexdigest()
