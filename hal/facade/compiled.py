"""`hal.compile` and `hal.load`, and the module that they return."""

from __future__ import annotations

import functools
import inspect
import os
import warnings
from pathlib import Path
from typing import Any, Callable, Mapping

import safetensors.torch
import torch
from torch import Tensor, nn
from torch.nn.modules.module import _global_forward_hooks, _global_forward_pre_hooks

from hal.config.schema import first_of
from hal.errors import ConfigError, ExecutionError, HalError, HalWarning, InputError, suggest
from hal.facade.auto import AUTO, Chooser
from hal.facade.configuring import ConfigLike, resolve_config
from hal.facade.loading import program_from
from hal.facade.program import Program
from hal.facade.reports import Report
from hal.facade.saving import bundle_of
from hal.facade.snapshot import unwrapped
from hal.facade.target import resolve_target
from hal.model.calls import Binder
from hal.store import folder
from hal.store.manifest import Bundle, Manifest

_SHARED_WITH_MODEL = ("_parameters", "_buffers", "_modules", "_non_persistent_buffers_set")


def compile(model: nn.Module, config: ConfigLike = None, **overrides: Any) -> CompiledModel:
    """Compile `model`, and verify it against eager PyTorch.

    `config` is a `Config`, a dict of its fields, or a config file; keywords override its fields.
    Raises a `HalError` that says why, if the model cannot be compiled or gives other answers.
    """
    resolved = resolve_config(config, overrides)
    if resolved.backend == AUTO:
        return _wrapped(Chooser(source_model(model), resolved))
    target = resolve_target(resolved)
    if target.problems:
        raise first_of(target.problems)
    program = Program(source_model(model), target)
    program.start()
    return _wrapped(program)


def load(path: str | os.PathLike[str], trust: bool = False, *, native: bool = True, **overrides: Any) -> CompiledModel:
    """Load what `CompiledModel.save` wrote. Keywords override the saved config, as `device` does.

    Only with `trust` is anything unpickled. With `native=False`, the artifact's machine code is not used.
    """
    try:
        return _wrapped(program_from(folder.read(Path(path).expanduser()), os.fspath(path), trust, native, overrides))
    except HalError as error:
        error.stage = error.stage or "load"
        raise


def source_model(model: nn.Module) -> nn.Module:
    """The plain module behind any compiled wrapper."""
    return model.original if isinstance(model, CompiledModel) else unwrapped(model)


class UncompiledMethodError(ExecutionError, AttributeError):
    """A method of the model was asked for, which would run uncompiled. `hasattr` takes it as absent."""

    code = "uncompiled-method"


class CompiledModel(nn.Module):
    """Takes the model's arguments and returns its results. Weights and data attributes are the model's own."""

    def __init__(self, program: Program | Chooser) -> None:
        super().__init__()
        self.training = isinstance(program, Program) and program.target.config.training
        vars(self).update({name: vars(program.model)[name] for name in _SHARED_WITH_MODEL})
        vars(self).update(_program=program, forward=_forward_of(program))

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        # Not inherited: while another thread traces a model, nn.Module.__call__ is the tracer's.
        own = vars(self)
        if own["_forward_hooks"] or own["_forward_pre_hooks"] or _global_forward_hooks or _global_forward_pre_hooks:
            return self._call_impl(*args, **kwargs)  # type: ignore[no-untyped-call]
        return own["forward"](*args, **kwargs)

    @property
    def report(self) -> Report:
        """The latest compilation: backend, device, verification and times."""
        return self._own.report

    @property
    def original(self) -> nn.Module:
        """The uncompiled model."""
        return self._own.model

    def ir(self, stage: str) -> str:
        """The text, at `stage`, of the variant that was used last."""
        backend = self._decided().backend
        text = self._decided().ir(stage.lower()) if stage.lower() in backend.ir_stages else None
        if text is None:
            raise unknown_stage(stage, backend.name, backend.ir_stages)
        return text

    def refresh(self) -> None:
        """Read the model again. Needed after edits through `.data`, or to Python attributes."""
        self._own.refresh()

    def save(self, path: str | os.PathLike[str]) -> None:
        """Write an artifact, a folder for `hal.load`, with every variant compiled so far and every bucket."""
        try:
            folder.check_destination(Path(path).expanduser())
            self._decided().prepare_buckets()
            folder.write(bundle_of(self._decided(), with_model=False), Path(path).expanduser())
        except HalError as error:
            error.backend, error.stage = error.backend or self.report.backend, error.stage or "save"
            raise

    def close(self) -> None:
        """Release the device. Later calls raise."""
        self._own.close()

    def __enter__(self) -> CompiledModel:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    def state_dict(self, *args: Any, **kwargs: Any) -> Any:
        """The model's state dict."""
        return self.original.state_dict(*args, **kwargs)

    def load_state_dict(self, state_dict: Mapping[str, Any], *args: Any, **kwargs: Any) -> Any:
        """Load weights into the model, and into the compiled program."""
        result = self.original.load_state_dict(state_dict, *args, **kwargs)
        self.refresh()
        return result

    def train(self, mode: bool = True) -> CompiledModel:
        """The mode is fixed by the config, so this changes nothing, and warns if asked to."""
        if mode != self.training:
            purpose = "training" if self.training else "inference"
            message = f"the model was compiled for {purpose}, and stays so"
            help = f"compile it again with training={mode}"
            warnings.warn(HalWarning(message, code="fixed-mode", help=help), stacklevel=2)
        return self

    def _apply(self, fn: Callable[[Tensor], Tensor], recurse: bool = True) -> CompiledModel:
        kinds = {(tensor.dtype, tensor.device) for tensor in (*self.parameters(), *self.buffers())}
        for dtype, device in kinds or {(torch.get_default_dtype(), torch.device("cpu"))}:
            try:
                moved = fn(torch.empty(0, dtype=dtype, device=device))
            except Exception as error:
                raise self._immovable() from error
            if (moved.dtype, moved.device) != (dtype, device):
                raise self._immovable()
        return self

    def _immovable(self) -> ConfigError:
        return ConfigError(
            "a compiled model cannot move to another dtype or device",
            code="cannot-move",
            help="compile again, with `precision` or `device` in the config",
            backend=self.report.backend,
            stage="run",
        )

    @property
    def _own(self) -> Program | Chooser:
        program: Program | Chooser = vars(self)["_program"]
        return program.chosen or program if isinstance(program, Chooser) else program

    def _decided(self) -> Program:
        if isinstance(self._own, Chooser):
            raise InputError("nothing is compiled yet", help="give the config inputs, or call the model")
        return self._own

    def __getattr__(self, name: str) -> Any:
        if name.startswith("__") or "_program" not in vars(self):
            raise AttributeError(name)
        value = getattr(self.original, name)
        if inspect.ismethod(value) and value.__self__ is self.original:
            raise UncompiledMethodError(
                f"{name}() would run the uncompiled model: only forward is compiled",
                help=f"call the compiled model itself; or .original.{name}(), if eager is what you want",
                backend=self.report.backend,
                stage="run",
            )
        return value

    def __setattr__(self, name: str, value: Any) -> None:
        if "_program" not in vars(self) or name in vars(self) or name.startswith("_"):
            object.__setattr__(self, name, value)
        else:
            setattr(self.original, name, value)
            self.refresh()

    def __reduce_ex__(self, protocol: Any) -> Any:
        """A pickle holds the compiled variants, and the model too if that pickles, so that it can compile more."""
        if isinstance(self._own, Chooser):
            return compile, (self.original, self._own.config)
        manifest, files, tensors = bundle_of(self._own, with_model=True)
        # As bytes: multiprocessing would move tensors into shared memory, behind the caller's back.
        return _unpickled, (manifest, files, safetensors.torch.save(tensors), self._own.target.config.cache)

    def __repr__(self) -> str:
        report = self.report
        return f"CompiledModel({type(self.original).__name__}, backend={report.backend!r}, device={report.device!r})"


def unknown_stage(stage: str, backend: str, stages: tuple[str, ...]) -> ConfigError:
    """The error for asking for IR that a backend does not have."""
    return ConfigError(
        f"the {backend} backend has no IR stage {stage!r}",
        code="unknown-stage",
        help=suggest(stage, stages) if stages else "use a backend that has IR",
        backend=backend,
        stage="emit",
    )


def _wrapped(program: Program | Chooser) -> CompiledModel:
    return _named(type(program.model).__name__)(program)


@functools.lru_cache(maxsize=256)
def _named(name: str) -> type[CompiledModel]:
    """Libraries such as transformers tell what a model is for by the name of its class."""
    return type(name, (CompiledModel,), {"__module__": __name__})


def _unpickled(manifest: Manifest, files: dict[str, bytes], weights: bytes, cache: bool) -> CompiledModel:
    bundle = Bundle(manifest, files, safetensors.torch.load(weights))
    return _wrapped(program_from(bundle, "a pickle", trust=True, native=True, overrides={"cache": cache}))


def _forward_of(program: Program | Chooser) -> Callable[..., Any]:
    """A forward with the model's own signature, which libraries inspect to decide what to pass."""

    def forward(*args: Any, **kwargs: Any) -> Any:
        return program(args, kwargs)

    vars(forward)["__signature__"] = Binder(program.model).signature
    return forward
