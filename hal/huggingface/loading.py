"""Loading a checkpoint, with no pickle and no downloaded code unless it is trusted."""

from __future__ import annotations

import os
import re
from contextlib import contextmanager, nullcontext
from pathlib import Path
from typing import Any, Iterator, NoReturn

import torch
from torch import nn

from hal.errors import HalError, ModelLoadError, summarize


def load_pretrained(name: str, trust: bool, dtype: torch.dtype | None = None) -> nn.Module:
    """The class that the checkpoint names, with its weights: in their own dtype, unless one is given."""
    try:
        import transformers
    except ImportError as error:
        raise ModelLoadError(
            f"Hugging Face models need transformers: {summarize(error)}",
            help="pip install transformers, or install hal with its extra: pip install '.[hf]'",
        ) from error
    if Path(name).is_dir() and not (Path(name) / "config.json").is_file():
        raise ModelLoadError(f"the folder {name} has no config.json", help="name a folder made by save_pretrained")
    transformers.utils.logging.disable_progress_bar()
    # Otherwise, for a model that has only pickled weights, transformers asks the hub to open a pull request.
    os.environ["DISABLE_SAFETENSORS_CONVERSION"] = "true"
    try:
        with nullcontext() if trust else _no_unpickling(name):
            model: nn.Module = _from_pretrained(transformers, name, trust, dtype)
    except HalError:
        raise
    except Exception as error:
        cause = error.__context__
        while cause is not None and not isinstance(cause, HalError):
            cause = cause.__context__
        if cause is not None:  # transformers rewords what torch.load raises.
            raise cause from None
        if isinstance(error, ImportError):
            raise ModelLoadError(
                f"the Hugging Face model {name!r} needs a package that is missing: {' '.join(str(error).split()):.600}",
                help="install that package with pip",
            ) from error
        if not trust and "trust_remote_code" in str(error):
            raise _untrusted(name, "comes with code of its own") from error
        if not trust and isinstance(error, OSError) and re.search(r"file named|cannot be loaded with", str(error)):
            raise _untrusted(name, "has no safetensors weights, and other formats are pickles") from error
        raise ModelLoadError(
            f"the Hugging Face model {name!r} failed to load: {summarize(error)}",
            help="check its name or folder, and that the hub can be reached; a private model needs HF_TOKEN",
        ) from error
    return model.eval()


def _from_pretrained(transformers: Any, name: str, trust: bool, dtype: torch.dtype | None) -> Any:
    config = transformers.AutoConfig.from_pretrained(name, trust_remote_code=trust)
    kernels = [value for key, value in vars(config).items() if "implementation" in key and "/" in str(value)]
    if kernels and not trust:
        raise _untrusted(name, f"asks for kernels from the hub ({kernels[0]})")
    options: dict[str, Any] = {"config": config} if trust else {"config": config, "use_safetensors": True}
    options.update({"dtype": dtype} if dtype else {})
    architecture = next(iter(config.architectures or ()), "")
    remote = [auto for auto, code in getattr(config, "auto_map", {}).items() if str(code).endswith(f".{architecture}")]
    known: Any = getattr(transformers, architecture, None)
    if transformers.PreTrainedModel in getattr(known, "__mro__", ()) and not (remote and trust):
        return known.from_pretrained(name, **options)
    auto = getattr(transformers, remote[0] if remote else "AutoModel")
    return auto.from_pretrained(name, trust_remote_code=trust, **options)


def _untrusted(name: str, reason: str) -> ModelLoadError:
    return ModelLoadError(f"{name} {reason}", code="untrusted", help="add --trust if you trust its source")


@contextmanager
def _no_unpickling(name: str) -> Iterator[None]:
    """A checkpoint's config or index can name pickled files even when safetensors are asked for."""

    def refuse(*args: Any, **kwargs: Any) -> NoReturn:
        raise _untrusted(name, "keeps weights in a pickle")

    original, torch.load = torch.load, refuse
    try:
        yield
    finally:
        torch.load = original
