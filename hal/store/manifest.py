"""The manifest of an artifact, as docs/artifacts.md describes it."""

from __future__ import annotations

import hashlib
import inspect
import json
from typing import TYPE_CHECKING, Any, Dict, List, Literal, NamedTuple, Optional, Tuple, Union

from pydantic import AfterValidator, BaseModel, ConfigDict, Field, NonNegativeInt, field_validator
from typing_extensions import Annotated, NotRequired, TypedDict

from hal.frontend.domain import parsed

if TYPE_CHECKING:
    from torch import Tensor

FORMAT = "hal-artifact"
VERSION = 7

_REQUIRED, _OTHER = "required", "other"

Index = NonNegativeInt
TensorType = Tuple[str, List[Index], str]
"""A dtype, a shape and a device."""
TensorName = Annotated[str, Field(pattern=r"^[^.]*(\.[^.]*){0,64}$")]
FilePath = Annotated[str, Field(pattern=r"^\w[\w.-]*(/\w[\w.-]*){0,4}$")]
Expression = Annotated[str, Field(max_length=4096), AfterValidator(lambda text: parsed(text) and text)]
Shape = Tuple[Union[int, Expression], ...]

BranchRecord = TypedDict(
    "BranchRecord",
    {
        "reference": Index,  # A container that was met before;
        "value": Any,  # or a constant;
        "class": str,  # or an object:
        "children": List["NodeRecord"],
        "fields": List[str],  # a tuple,
        "items": List[Any],  # or a mutable container.
        "attributes": List[str],
        "maxlen": Optional[Index],
    },
    total=False,
)
NodeRecord = Union[Literal["tensor"], BranchRecord]


class SignatureRecord(TypedDict):
    """A `Signature`. Its strides and its context are present only where they are unusual."""

    arguments: List[Tuple[str, NodeRecord]]
    positions: List[Index]
    tensors: List[TensorType]
    strides: NotRequired[List[Tuple[Index, Tuple[Tuple[Index, ...], Tuple[Index, ...], Tuple[Index, ...]]]]]
    context: NotRequired[Tuple[str, List[Tuple[str, str]]]]
    ordinary_encoders: NotRequired[List[str]]


class _Record(BaseModel):
    model_config = ConfigDict(extra="forbid")


class TensorRecord(_Record):
    """One of the model's tensors. Tied tensors have the same `key` in the weights file."""

    key: str
    kind: Literal["parameter", "frozen", "buffer", "attribute"]
    complex: bool = False


class ConfigRecord(_Record):
    """The model's `config` attribute."""

    transformers: bool
    data: Any


class GenerationRecord(_Record):
    """The name of the model's class in its library, if it has one there, and the settings of its decoding loop."""

    architecture: Optional[str]
    settings: Dict[str, Any]


class ModelRecord(_Record):
    """What a call needs to know of the model."""

    name: str
    parameters: List[Tuple[str, str, Any]]
    """The name, kind and default of each parameter of forward."""
    tensors: Dict[TensorName, TensorRecord]
    state: List[str]
    mutating: bool
    pickle: Optional[str] = None
    defaults: Dict[str, List[Any]] = {}
    """By keyword, the values that mean the same as leaving it out."""
    config: Optional[ConfigRecord] = None
    processor: Dict[FilePath, str] = {}
    """By path, the files of the processor that makes the model's inputs."""
    generation: Optional[GenerationRecord] = None

    @field_validator("tensors")
    @classmethod
    def _few_modules(cls, tensors: dict[str, TensorRecord]) -> dict[str, TensorRecord]:
        """Each part of a name becomes a module, which takes a thousand times the memory of its text."""
        modules = {name[:end] for name in tensors for end, letter in enumerate(name) if letter == "."}
        if len(modules) > 8 * len(tensors) + 256:
            raise ValueError("the tensors' names make far more modules than there are tensors")
        return tensors

    def forward_parameters(self) -> list[inspect.Parameter]:
        """The inverse of `parameter_records`."""
        defaults = {_REQUIRED: inspect.Parameter.empty, _OTHER: ...}
        return [
            inspect.Parameter(name, getattr(inspect.Parameter, kind), default=defaults.get(default, default))
            for name, kind, default in self.parameters
        ]


def parameter_records(signature: inspect.Signature) -> list[tuple[str, str, Any]]:
    """A default is kept only if it is None or a boolean: a call may spell those out, and keep its signature."""

    def default(value: Any) -> Any:
        simple = value is None or isinstance(value, bool)
        return value if simple else _REQUIRED if value is inspect.Parameter.empty else _OTHER

    return [(p.name, p.kind.name, default(p.default)) for p in signature.parameters.values()]


class LayoutRecord(_Record):
    """A `CallSpec` and a `ResultSpec`."""

    arguments: List[Tuple[str, NodeRecord]]
    keywords: List[str]
    positions: Tuple[Index, ...]
    inputs: List[TensorType]
    result: NodeRecord
    edits: List[Tuple[Index, NodeRecord]]
    results: List[Tuple[str, str, str]]
    """A name, a dtype and a device for each."""
    picked: Tuple[Index, ...]
    mutated: Tuple[Index, ...]
    sources: Tuple[Index, ...]
    reads_storage: bool
    loss: Index
    cuts: Tuple[Tuple[Index, Index, Index, int], ...]
    carried: Tuple[Tuple[Index, Index], ...] = ()


class RungRecord(_Record):
    """A `Bucket`. `ladder` is the position of its size plan in the manifest."""

    ladder: Index
    sizes: Optional[Tuple[Index, ...]]
    padded: List[str]
    rows: Optional[str]


class CheckRecord(_Record):
    """A `Check`."""

    inputs: List[TensorRecord]
    results: List[TensorRecord]
    others: List[TensorRecord]
    computed: Optional[Literal["float64", "float32", "float16", "bfloat16"]]


class VariantRecord(_Record):
    """One compiled signature. `graph`, and the values of `native`, name files."""

    signature: SignatureRecord
    layout: LayoutRecord
    report: Dict[str, Any]
    graph: Optional[str] = None
    constants: List[TensorRecord] = []
    native: Dict[str, str] = {}
    rung: Optional[RungRecord] = None
    check: Optional[CheckRecord] = None


class SizesRecord(_Record):
    """A `SymbolicGraph` with its `Domain`."""

    shapes: Tuple[Shape, ...]
    constraints: Tuple[Tuple[Expression, str], ...]
    fixed: Tuple[Tuple[Index, Index, str], ...]
    example: Dict[str, Index]
    results: Tuple[Tuple[Union[int, Expression, None], ...], ...]
    extents: Tuple[Expression, ...]
    exact: Dict[str, str]
    rows: Tuple[str, ...]


class LadderRecord(VariantRecord):
    """A `SizePlan`: its example's signature and layout, and its symbolic graph, with no native code."""

    mode: Literal["symbolic", "padded", "exact", "static"]
    sizes: Optional[SizesRecord]
    buckets: Dict[str, Annotated[List[Index], Field(min_length=1)]]
    why: str
    any_size: bool
    foreign: bool = False
    """Whether its graph was captured for another backend or precision than the manifest's."""


class Manifest(_Record):
    """All of manifest.json but the format, the list of files, the signature and the checksum."""

    config: Dict[str, Any]
    versions: Dict[str, str]
    target: str
    model: ModelRecord
    variants: List[VariantRecord]
    ladders: List[LadderRecord] = []
    aliases: List[str] = []
    """Keys of signatures with other strides, repeats or context, for which the model was seen to answer alike."""
    foreign: bool = False
    """Whether its graphs and settings come from an artifact that its signer did not make."""

    def graph_files(self) -> set[str]:
        """The names of the files that hold graphs."""
        return {record.graph for record in (*self.variants, *self.ladders) if record.graph}


class Bundle(NamedTuple):
    """An artifact in memory."""

    manifest: Manifest
    files: dict[str, bytes]
    tensors: dict[str, Tensor]
    signed: bool = True
    """Whether this user made its native code: `read` found the user's signature, or `write` is to add it."""


def add_file(files: dict[str, bytes], name: str, content: bytes) -> str:
    """Add a file under a name that begins with its digest, and return that name."""
    name = f"{hashlib.sha256(content).hexdigest()[:16]}-{name}"
    files[name] = content
    return name


def signed_text(document: dict[str, Any]) -> str:
    """The text that a manifest's signature signs. Through the digests in the manifest, it covers every file."""
    return "artifact " + checksum({key: value for key, value in document.items() if key != "signature"})


def checksum(document: dict[str, Any]) -> str:
    """The SHA-256 of a manifest's content, whatever its spacing and order of keys."""
    content = {key: value for key, value in document.items() if key != "checksum"}
    return hashlib.sha256(json.dumps(content, sort_keys=True, separators=(",", ":")).encode()).hexdigest()
