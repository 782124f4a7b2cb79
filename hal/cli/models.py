"""Loading each kind of MODEL."""

from __future__ import annotations

import importlib.machinery
import importlib.util
import os
import sys
from pathlib import Path
from types import ModuleType
from typing import Any, NamedTuple, Sequence

import torch
from torch import nn

from hal.errors import HalError, ModelLoadError, suggest, summarize
from hal.frontend.calls import Binder
from hal.frontend.frames import source_of
from hal.integrations.transformers.inputs import default_inputs
from hal.integrations.transformers.loading import load_pretrained
from hal.integrations.transformers.processors import find_processor
from hal.stages import stage

_KINDS = "MODEL is file.py:name, package.module:name, hf:ID[@REVISION], a Hugging Face model folder or a .pt2 file"


class Loaded(NamedTuple):
    """A model, with the example inputs and the processor that come with it."""

    model: nn.Module
    inputs: Any
    """Its example inputs, or None."""
    other_inputs: Sequence[Any] = ()
    """Other ways to call it, which its artifact should take too."""
    processor: Any = None


def load_model(reference: str, trust: bool, generating: bool = False, dtype: torch.dtype | None = None) -> Loaded:
    """Load any kind of MODEL. A checkpoint is loaded in `dtype`, with example inputs unless `generating`."""
    with stage("load"):
        try:
            return _load(reference, trust, generating, dtype)
        except HalError:
            raise
        except (Exception, SystemExit) as error:
            place = source_of(error)
            raise ModelLoadError(
                f"{reference} failed to load: {summarize(error)}",
                notes=[f"at {place}"] if place and not place.startswith(("<", __file__)) else [],
                help="mend that error; --debug shows its traceback",
            ) from error


def _load(reference: str, trust: bool, generating: bool, dtype: torch.dtype | None) -> Loaded:
    path = Path(os.path.expanduser(reference))
    is_on_hub = reference.lower().startswith("hf:")
    if is_on_hub or (reference and os.path.isdir(path)):
        name = reference[3:] if is_on_hub else str(path)
        model, processor = load_pretrained(name, trust, dtype), find_processor(name, trust)
        examples = [] if generating else default_inputs(model, processor)
        return Loaded(model, examples[0] if examples else None, examples[1:], processor)
    if path.suffix.lower() == ".pt2":
        return Loaded(*_load_exported(path, trust))
    source, colon, name = reference.rpartition(":")
    if colon and source and name:
        return Loaded(*_from_attribute(_import(source), name, reference))
    if path.suffix.lower() == ".py":
        raise ModelLoadError(f"{reference} does not say which model in it to load", help=f"write {reference}:NAME")
    if path.is_file():
        raise ModelLoadError(f"{reference} is not a kind of model that hal loads", help=_KINDS)
    hub = f"for a Hugging Face model, write hf:{reference}; " if reference.count("/") == 1 and not path.suffix else ""
    raise ModelLoadError(f"there is no model {reference!r}", help=hub + _KINDS)


def _import(source: str) -> ModuleType:
    if source.lower().endswith(".py"):
        return _import_file(Path(source).expanduser())
    sys.path.append(str(Path.cwd()))
    try:
        return importlib.import_module(source)
    except ModuleNotFoundError as error:
        if not f"{source}.".startswith(f"{error.name}."):
            raise
        raise ModelLoadError(f"there is no module named {source!r}", help=f"install it; {_KINDS}") from error


def _import_file(path: Path) -> ModuleType:
    if not path.is_file():
        raise ModelLoadError(f"the file {path} does not exist", help="check the path")
    path = path.resolve()
    sys.path.insert(0, str(path.parent))  # It can import its neighbours, as when Python runs it.
    name = path.stem if path.stem.isidentifier() and path.stem not in sys.modules else "hal_model_file"
    loader = importlib.machinery.SourceFileLoader(name, str(path))
    module = importlib.util.module_from_spec(importlib.machinery.ModuleSpec(name, loader, origin=str(path)))
    module.__file__ = str(path)
    sys.modules[name] = module
    loader.exec_module(module)
    return module


def _from_attribute(module: ModuleType, name: str, reference: str) -> tuple[nn.Module, Any]:
    found: Any = module
    for part in name.split("."):
        if not hasattr(found, part):
            public = [key for key in getattr(found, "__all__", dir(found)) if not key.startswith("_")]
            raise ModelLoadError(f"{reference.rpartition(':')[0]} has no {name!r}", help=suggest(part, public))
        found = getattr(found, part)
    if callable(found) and not isinstance(found, nn.Module):
        found = found()
    model, inputs = found if isinstance(found, (tuple, list)) and len(found) == 2 else (found, None)
    if not isinstance(model, nn.Module):
        raise ModelLoadError(
            f"{reference} gives a {type(model).__name__}, not a torch.nn.Module",
            help="name a module, or a function that returns a module or (module, inputs)",
        )
    return model, inputs


def _load_exported(path: Path, trust: bool) -> tuple[nn.Module, Any]:
    if not path.is_file():
        raise ModelLoadError(f"the file {path} does not exist", help="check the path")
    if not trust:
        raise ModelLoadError(
            f"loading {path} may unpickle parts of it, which can run any code",
            code="untrusted",
            help="add --trust if you trust its source",
        )
    if not hasattr(torch, "export"):
        raise ModelLoadError(f"torch {torch.__version__} cannot read .pt2 files", help="upgrade torch")
    with path.open("rb") as stream:
        program = torch.export.load(stream)
    model = program.module()
    for module in model.modules():
        module.training = False  # The mode that it was exported in is part of its graph.
    if program.example_inputs is None:
        return model, None
    args, kwargs = program.example_inputs
    return model, Binder(model).named(args, kwargs) if kwargs else tuple(args)
