"""Loading a checkpoint, with no pickle and no downloaded code unless it is trusted."""

from __future__ import annotations

import os
import re
import sys
import threading
import traceback
from contextlib import contextmanager, nullcontext
from functools import partial
from pathlib import Path
from typing import Any, Iterator, NamedTuple

import torch
from torch import nn

from hal._torch.patches import patch
from hal.errors import HalError, ModelLoadError, summarize
from hal.integrations.transformers.releases import dtype_keyword

_untrusted_load_lock = threading.RLock()


class Checkpoint(NamedTuple):
    """A folder, or a repository on the hub with the branch, tag or commit to use."""

    name: str
    revision: str | None = None

    @classmethod
    def parse(cls, reference: str) -> Checkpoint:
        """Read `ID`, `ID@REVISION` or a folder's path."""
        name, at, revision = reference.partition("@")
        if not at or os.path.isdir(reference):
            return cls(reference)
        if not revision:
            raise ModelLoadError(f"hf:{reference} has no revision after the @", help="add a commit, tag or branch")
        if os.path.isdir(name):
            message = f"{name} is a folder here, and a folder has no revisions"
            raise ModelLoadError(message, help=f"leave out @{revision}; for the hub's model, run from another folder")
        return cls(name, revision)

    def options(self, trust: bool) -> dict[str, Any]:
        """Keywords for the `from_pretrained` of an Auto class. They pin the revision of remote code too."""
        code = {"code_revision": self.revision} if trust and self.revision else {}
        return {"trust_remote_code": trust, **self.pin, **code}

    @property
    def pin(self) -> dict[str, str]:
        """The keyword that pins the revision, for any function that reads the repository."""
        return {"revision": self.revision} if self.revision else {}


def load_pretrained(reference: str, trust: bool, dtype: torch.dtype | None = None) -> nn.Module:
    """Load a model of the class that the checkpoint names. Its weights keep their dtype, unless one is given."""
    checkpoint = Checkpoint.parse(reference)
    name = checkpoint.name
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
            model: nn.Module = _from_pretrained(transformers, checkpoint, trust, dtype)
    except HalError:
        raise
    except Exception as error:
        for cause in _causes(error):  # transformers rewords what torch.load and the hub raise.
            if isinstance(cause, HalError):
                raise cause from None
            if refusal := _hub_refusal(checkpoint, cause):
                raise refusal from error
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


def _causes(error: BaseException | None) -> Iterator[BaseException]:
    while error is not None:
        yield error
        error = error.__context__


def _hub_refusal(checkpoint: Checkpoint, error: BaseException) -> ModelLoadError | None:
    from huggingface_hub import constants, utils

    name, page = checkpoint.name, f"{constants.ENDPOINT}/{checkpoint.name}"
    if isinstance(error, utils.GatedRepoError):
        help = f"ask for access at {page} and set HF_TOKEN to a token of that account"
        return ModelLoadError(f"the Hugging Face model {name!r} is gated", help=help)
    if isinstance(error, utils.RevisionNotFoundError):
        message = f"the Hugging Face model {name!r} has no revision {checkpoint.revision!r}"
        return ModelLoadError(message, help=f"name one of the commits, tags or branches at {page}")
    return None


def _refuse_unpinned_code(transformers: Any, checkpoint: Checkpoint) -> None:
    """A config may name a class in another repository, as "owner/repository--module.Class"."""
    settings = transformers.PretrainedConfig.get_config_dict(checkpoint.name, **checkpoint.pin)[0]
    others = set(re.findall(r"([\w.-]+/[\w.-]+?)--", str(settings.get("auto_map", "")))) - {checkpoint.name}
    if others:
        raise ModelLoadError(
            f"{checkpoint.name} runs code from {min(others)}, which the revision {checkpoint.revision!r} does not pin",
            code="untrusted",
            help="copy the model and that code into one folder; or leave out the revision, to run the newest code",
        )


def _from_pretrained(transformers: Any, checkpoint: Checkpoint, trust: bool, dtype: torch.dtype | None) -> Any:
    name = checkpoint.name
    if trust and checkpoint.revision:
        _refuse_unpinned_code(transformers, checkpoint)
    config = transformers.AutoConfig.from_pretrained(name, **checkpoint.options(trust))
    kernels = [value for key, value in vars(config).items() if "implementation" in key and "/" in str(value)]
    if kernels and not trust:
        raise _untrusted(name, f"asks for kernels from the hub ({kernels[0]})")
    options: dict[str, Any] = {"config": config} if trust else {"config": config, "use_safetensors": True}
    options.update({dtype_keyword(): dtype} if dtype else {})
    architecture = next(iter(config.architectures or ()), "")
    remote = [auto for auto, code in getattr(config, "auto_map", {}).items() if str(code).endswith(f".{architecture}")]
    known: Any = getattr(transformers, architecture, None)
    if transformers.PreTrainedModel in getattr(known, "__mro__", ()) and not (remote and trust):
        return known.from_pretrained(name, **checkpoint.pin, **options)
    auto = getattr(transformers, remote[0] if remote else "AutoModel")
    return auto.from_pretrained(name, **checkpoint.options(trust), **options)


def _untrusted(name: str, reason: str) -> ModelLoadError:
    return ModelLoadError(f"{name} {reason}", code="untrusted", help="add --trust if you trust its source")


@contextmanager
def _no_unpickling(name: str) -> Iterator[None]:
    """A checkpoint's config or index can name pickled files even when safetensors are asked for."""

    loader = threading.get_ident()

    def load(original: Any, *args: Any, **kwargs: Any) -> Any:
        callers = (frame.f_globals.get("__name__", "") for frame, _ in traceback.walk_stack(sys._getframe()))
        # transformers may read shards in threads of its own.
        if threading.get_ident() == loader or any(caller.startswith("transformers.") for caller in callers):
            raise _untrusted(name, "keeps weights in a pickle")
        return original(*args, **kwargs)

    with _untrusted_load_lock, patch("unpickling", lambda target: partial(load, target.original)):
        yield
