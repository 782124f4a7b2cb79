"""The values of --input: specs, and .npy, .npz and .safetensors files."""

from __future__ import annotations

import os
import re
from pathlib import Path
from typing import Any, Sequence

import numpy
import torch
from safetensors.torch import load_file

from hal.config.specs import looks_like_spec, parse_spec
from hal.errors import InputError, summarize

_SUFFIXES = (".npy", ".npz", ".safetensors")
_FORMS = (
    "give a spec such as 'float32[1,3,224,224]', or a .npy, .npz or .safetensors file; text goes after the artifact"
)


def read_inputs(flags: Sequence[str]) -> tuple[list[Any], dict[str, Any]]:
    """Positional and named inputs. Specs stay as text, for the model to give them fitting values."""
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


def _load(path: Path) -> dict[str, torch.Tensor]:
    if not os.path.isfile(path):
        raise InputError(f"the input file {path} does not exist", help="check the path", stage="inputs")
    try:
        if path.suffix.lower() == ".safetensors":
            tensors = load_file(str(path))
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
