"""A command's tensors, in and out: the specs and files of --input, texts to tokenize, and the file that -o names."""

from __future__ import annotations

import contextlib
import os
import re
from pathlib import Path
from typing import Any, Mapping, Sequence

import numpy
import safetensors.torch
import torch
from torch import Tensor, nn

from hal.config.specs import looks_like_spec, parse_spec
from hal.errors import ArtifactError, InputError, summarize
from hal.frontend.saved import SavedModel
from hal.frontend.tree import Flattener, paths
from hal.integrations.transformers.processors import tokenized
from hal.store.folder import copy_access

_SUFFIXES = (".npy", ".npz", ".safetensors")
_FORMS = (
    "give a spec such as 'float32[1,3,224,224]', or a .npy, .npz or .safetensors file; text goes after the artifact"
)


def read_inputs(flags: Sequence[str]) -> tuple[list[Any], dict[str, Any]]:
    """Positional and named inputs. Specs stay as text until the model is there to choose their values."""
    positional, named = [], {}
    for flag in flags:
        match = None if os.path.isfile(flag) else re.fullmatch(r"\s*(\w+)\s*=(.*)", flag)
        for name, value in _read(*((match[1], match[2].strip()) if match else (None, flag))):
            if name is None:
                positional.append(value)
            elif name in named:
                raise InputError(f"the input {name} is given twice", help="give it once", stage="inputs")
            else:
                named[name] = value
    return positional, named


def _read(name: str | None, text: str) -> list[tuple[str | None, Any]]:
    path = Path(os.path.expanduser(text))
    if path.suffix.lower() not in _SUFFIXES:
        try:
            parse_spec(text)
        except ValueError as error:
            problem = str(error) if looks_like_spec(text) else f"{text!r:.100} is neither a spec nor a file of tensors"
            raise InputError(problem, help=_FORMS, stage="inputs") from None
        return [(name, text)]
    tensors = _load(path)
    if name is None:
        # numpy.savez names positional arrays arr_0, arr_1 and so on.
        return [(None if re.fullmatch(r"arr_\d+", key) else key, tensor) for key, tensor in tensors.items()]
    if name not in tensors and len(tensors) != 1:
        raise InputError(
            f"{path} holds no tensor named {name}",
            help=f"it holds: {', '.join(tensors)}; leave out NAME= to pass them all by those names",
            stage="inputs",
        )
    return [(name, tensors[name] if name in tensors else next(iter(tensors.values())))]


def _load(path: Path) -> dict[str, Tensor]:
    if not os.path.isfile(path):
        raise InputError(f"the input file {path} does not exist", help="check the path", stage="inputs")
    try:
        if path.suffix.lower() == ".safetensors":
            tensors = safetensors.torch.load_file(str(path))
        else:
            loaded = numpy.load(path, allow_pickle=False)
            arrays = {"arr_0": loaded} if isinstance(loaded, numpy.ndarray) else dict(loaded)
            tensors = {key: torch.from_numpy(a.astype(a.dtype.newbyteorder("="))) for key, a in arrays.items()}
    except Exception as error:
        reason = "it holds no plain arrays" if "pickle" in str(error) else summarize(error)
        raise InputError(
            f"the input file {path} cannot be read: {reason}",
            help="save numeric arrays with numpy.save, numpy.savez or safetensors; hal never unpickles inputs",
            stage="inputs",
        ) from error
    if not tensors:
        raise InputError(f"the input file {path} holds no tensor", help=_FORMS, stage="inputs")
    return tensors


def with_texts(model: nn.Module, texts: Sequence[str], named: Mapping[str, Any]) -> dict[str, Any]:
    """Add the texts' tokens to the named inputs. They are padded if the artifact takes only one length."""
    if not isinstance(model, SavedModel) or not hasattr(model, "tokenizer"):
        help = "pass tensors with --input; or compile it from hf:ID, which saves the model's tokenizer too"
        raise InputError("the artifact takes no text, as it has no tokenizer", help=help, stage="inputs")
    manifest = model.artifact.manifest
    signatures = []  # Each has the dtype, shape and device of its tensors, by name.
    for record in manifest.variants:
        names = [name for name, node in record.signature["arguments"] if node == "tensor"]
        signatures.append(dict(zip(names, record.signature["tensors"])))
    lengths = [each["input_ids"][1][-1] for each in signatures if "input_ids" in each]
    if not lengths:
        message = "the artifact takes no text, as its model takes no input_ids"
        raise InputError(message, help="pass tensors with --input", stage="inputs")
    varies = manifest.config.get("buckets") or any(plan.sizes for plan in manifest.ladders)
    tokens = tokenized(model.tokenizer, texts, None if varies else max(lengths))
    inputs = {**{name: tensor for name, tensor in tokens.items() if any(name in each for each in signatures)}, **named}
    missing = min((each.keys() - inputs.keys() for each in signatures), key=len)
    if missing:
        help = f"add --input {min(missing)}=FILE, or a spec"
        raise InputError(f"the model also needs {', '.join(sorted(missing))}", help=help, stage="inputs")
    return inputs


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
