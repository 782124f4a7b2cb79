"""`hal.compile` and `hal.load`, and the module that they return."""

from __future__ import annotations

import copy
import functools
import os
import pickle
import warnings
import weakref
from pathlib import Path
from typing import Any, Callable, Mapping, Protocol, Sequence

import safetensors.torch
import torch
from torch import Tensor, nn
from torch.nn.modules.module import register_module_module_registration_hook

from hal._torch.eager import GLOBAL_HOOKS, MODULE_TABLES, call_with_hooks, hook_tables_in, move_with
from hal.api.closing import close_when_idle, refusing
from hal.api.configuring import ConfigLike, read_config
from hal.api.loading import program_from, trust_for
from hal.api.methods import attribute_of
from hal.api.precompiling import Largest, precompile
from hal.api.saving import bundle_of, pickled_source, refuse_own_generation, unsaveable
from hal.config.schema import Config
from hal.dispatch.dispatcher import Dispatcher
from hal.dispatch.variants import Variants
from hal.errors import ConfigError, HalError, HalWarning, InputError, suggest
from hal.frontend.calls import Binder
from hal.frontend.isolation import is_isolated, isolated
from hal.frontend.modes import trained_by_hand
from hal.frontend.saved import SavedModel
from hal.frontend.shadow import own_attributes
from hal.frontend.source import unreadable, unwrapped
from hal.integrations.transformers.engine import compile_generation, prepare_generation
from hal.integrations.transformers.generating import generates
from hal.jobs.auto import Chooser
from hal.jobs.forward.lost_gradients import note_call_with_gradients_on, set_to_eval
from hal.jobs.partial.program import PartialProgram
from hal.jobs.partial.router import Fallback, Whole, compile_whole, may_run_in_parts
from hal.jobs.train.router import Trainable
from hal.report import Report
from hal.stages import interruptible
from hal.store import folder
from hal.store.artifact import Trust
from hal.store.manifest import Bundle, Manifest
from hal.store.stripping import stripped


class Router(Protocol):
    """Takes a compiled model's calls: a `Dispatcher`; or a `Chooser`, `Fallback` or `Trainable`, which picks one."""

    model: nn.Module

    def call(self, args: Sequence[Any], kwargs: Mapping[str, Any]) -> Any: ...

    def update(self, **how: bool) -> None: ...

    def close(self) -> None: ...


@interruptible()
def compile(model: nn.Module, config: ConfigLike = None, **overrides: Any) -> CompiledModel:
    """Compile `model`, and verify it against eager PyTorch.

    `config` is a `Config`, a dict of its fields, or a config file; keywords override its fields.
    Raises a `HalError` that says why, if the model cannot be compiled or gives other answers.
    """
    resolved = read_config(config, **overrides)  # A mistake in the config is told before one in the model.
    model = source_model(model, resolved)
    if resolved.training or resolved.gradients:
        return _wrapped(Trainable(model, resolved))
    if may_run_in_parts(model, resolved):
        return _wrapped(Fallback(model, resolved, _wrapped))
    return _wrapped(compile_whole(model, resolved))


@interruptible()
def load(path: str | os.PathLike[str], trust: bool = False, *, native: bool = True, **overrides: Any) -> CompiledModel:
    """Load what `CompiledModel.save` wrote. Keywords override the saved config, as `device` does.

    Native code runs only if this user made it, or with `trust`; otherwise the artifact's graphs are compiled.
    Only with `trust` is anything unpickled. With `native=False`, the artifact's native code is never used,
    and unless it has `trust` it neither chooses the backend nor builds anything but plain data.
    """
    try:
        with torch.inference_mode(False):
            bundle, name = folder.read(Path(path).expanduser()), os.fspath(path)
            return _restored(program_from(bundle, name, overrides, trust_for(bundle, name, trust, native)))
    except HalError as error:
        error.stage = error.stage or "load"
        raise


def source_model(model: nn.Module, config: Config) -> nn.Module:
    """The plain module behind any compiled wrapper; or raise, if the config has no way to take it."""
    if isinstance(model, CompiledModel):
        model.sync()
    model = model.original if isinstance(model, CompiledModel) else unwrapped(model)
    refusal = None if may_run_in_parts(model, config) else unreadable(model)
    if refusal is not None:
        raise refusal
    return model


class CompiledModel(nn.Module):
    """Takes the model's arguments and returns its results. Weights and data attributes are the model's own."""

    _program: Router

    def __init__(self, program: Router) -> None:
        super().__init__()
        self.training = False
        vars(self).update({name: vars(program.model)[name] for name in MODULE_TABLES})
        vars(self).update(_program=program, forward=_forward_of(program))

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        # Not inherited: while another thread traces a model, nn.Module.__call__ is the tracer's.
        own = vars(self)
        if any(hook_tables_in(own)) or any(GLOBAL_HOOKS):
            return call_with_hooks(self, *args, **kwargs)
        return own["forward"](*args, **kwargs)

    @property
    def report(self) -> Report:
        """The latest compilation: backend, device, verification and times."""
        return self._own.report

    @property
    def original(self) -> nn.Module:
        """The uncompiled model."""
        return self._own.model

    @property
    def training(self) -> bool:
        """False, unless it was compiled with `gradients` or `training`."""
        return bool(self._trainable and self._trainable.training)

    @training.setter
    def training(self, mode: bool) -> None:
        vars(self)["training"] = mode

    @property  # type: ignore[misc]
    def __class__(self) -> Any:
        """With `gradients` it passes for the model, whose class tells a trainer what the labels are and how to save."""
        return type(self.original if self._trainable and self._trainable.config.gradients else self)

    def ir(self, stage: str) -> str:
        """The text, at `stage`, of the variant that was used last."""

        def emit(variants: Variants) -> str | None:
            variant = variants.latest()
            with isolated():
                return variant.ir(variants.table.source, stage.lower())

        if isinstance(self._own, PartialProgram):
            return self._own.ir(stage)
        program = self._whole_program()
        backend = program.selection.plugin.backend
        text = program.change(emit) if stage.lower() in backend.ir_stages else None
        if text is None:
            raise unknown_stage(stage, backend.name, backend.ir_stages)
        return text

    def precompile(
        self,
        up_to: Largest | None = None,
        progress: Callable[[int, int], object] | None = None,
        *,
        generate: Mapping[str, Any] | None = None,
    ) -> None:
        """Compile now every program that inputs up to these shapes need, as in `{"input_ids": (32, 256)}`.

        Calls go on meanwhile. `progress` gets the number done, and the number in all. `generate` has the arguments
        of a generation to compile for instead, as for a target, whose code cannot be called.
        """
        if generate is not None:
            return compile_generation(self, generate)
        return precompile(self._whole_program(), {} if up_to is None else up_to, progress)

    def refresh(self) -> None:
        """Capture the model again, at the next call. It is for changes that hal cannot see, as to the environment."""
        self._program.update(recapture=True)

    @interruptible()
    def save(self, path: str | os.PathLike[str], processor: Any = None) -> None:
        """Write an artifact, a folder for `hal.load`, with every variant compiled so far and every bucket.

        `processor` is a tokenizer or a processor from transformers, to keep with it. A model that
        generates, and has compiled nothing yet, first compiles that.
        """
        try:
            folder.check_destination(Path(path).expanduser())
            pickles = isinstance(self._own, Dispatcher) and self._own.selection.plugin.backend.needs_model
            if generates(self.original) and not (self.report.inputs or pickles):  # A pickle needs no program.
                refuse_own_generation(self.original)
                prepare_generation(self, processor)
            if isinstance(self._own, PartialProgram):
                raise unsaveable(self.report)
            bundle = self._bundle(with_model=False, processor=processor)
            folder.write(stripped(bundle), Path(path).expanduser())
        except HalError as error:
            error.backend, error.stage = error.backend or self.report.backend, error.stage or "save"
            raise

    def close(self) -> None:
        """Release the device, once running calls have ended. Later calls raise."""
        if not close_when_idle(self._program):
            vars(self)["forward"] = refusing(vars(self)["forward"])

    def sync(self) -> None:
        """With `sync_weights=False`: write the weights that are on the device into the model's parameters."""
        if self._trainable:
            self._trainable.sync_weights()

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
        self._program.update(new_weights=True)
        return result

    def train(self, mode: bool = True) -> CompiledModel:
        """After `eval()`, a step evaluates. A model that was compiled for inference stays so, and warns."""
        if self._trainable:
            self._trainable.train(mode)
        elif mode:
            set_to_eval.discard(self.original)
            message = "the model was compiled for inference, and stays so"
            help = "compile it again with gradients=True or training=True"
            warnings.warn(HalWarning(message, code="fixed-mode", help=help), stacklevel=2)
        else:
            set_to_eval.add(self.original)
            by_hand = trained_by_hand(self.original)
            for module in (module for module in self.original.modules() if id(module) in by_hand):
                module.training = False
        return self

    def _apply(self, fn: Callable[[Tensor], Tensor], recurse: bool = True) -> CompiledModel:
        if self._trainable and self._trainable.config.gradients:  # Its weights are arguments, wherever they lie.
            move_with(self.original, fn)
            return self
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
    def _own(self) -> Whole | PartialProgram:
        """The program that ran last; or a chooser that has not chosen yet."""
        given: Any = self._program
        program = given.current if isinstance(given, (Fallback, Trainable)) else given
        return program.chosen or program if isinstance(program, Chooser) else program

    @property
    def _trainable(self) -> Trainable | None:
        given = vars(self).get("_program")
        return given if isinstance(given, Trainable) else None

    def _bundle(self, **how: Any) -> Bundle:
        make = functools.partial(bundle_of, **how)
        return self._trainable.saved(make) if self._trainable else self._whole_program().change(make)

    def _whole_program(self) -> Dispatcher:
        if not isinstance(self._own, Dispatcher):
            raise InputError("nothing is compiled yet", help="give the config inputs, or call the model")
        return self._own

    def __getattr__(self, name: str) -> Any:
        if name.startswith("__") or "_program" not in vars(self):
            raise AttributeError(name)
        model = self.original
        if name == "optimizer" and self._trainable and self._trainable.optimizer and not hasattr(model, name):
            return self._trainable.optimizer
        if name in ("generate", "compute_transition_scores") and isinstance(model, SavedModel):
            model = model.generator()
        return attribute_of(model, name, vars(self)["forward"], self.report.backend, self._program)

    def __setattr__(self, name: str, value: Any) -> None:
        if "_program" not in vars(self) or name in vars(self) or name.startswith("_"):
            object.__setattr__(self, name, value)
        else:
            setattr(self.original, name, value)
            self._program.update()

    def __deepcopy__(self, memo: Any) -> Any:
        if is_isolated():  # hal is copying a model that can reach this one, as through its hook's owner.
            return self
        if self._trainable and not self._trainable.by_backend:
            return _trainable_again(*copy.deepcopy(self.__reduce_ex__(pickle.HIGHEST_PROTOCOL)[1], memo))
        if isinstance(self._own, PartialProgram):
            return compile(copy.deepcopy(self.original, memo), self._own.config)
        rebuild, arguments = self.__reduce_ex__(pickle.HIGHEST_PROTOCOL)
        return rebuild(*arguments)

    def __reduce_ex__(self, protocol: Any) -> Any:
        """A pickle holds the compiled variants, and the model too if that pickles, so that it can compile more."""
        if isinstance(self._own, Chooser):
            return compile, (self.original, self._own.config)
        if isinstance(self._own, PartialProgram):
            return _compiled_again, (pickled_source(self.original), self._own.config)
        if self._trainable and not self._trainable.by_backend:  # An optimizer that is pickled beside it stays its own.
            return _trainable_again, (*self._trainable.portable(), self._trainable.flipped)
        manifest, files, tensors, signed = self._bundle(with_model=True)
        trust = self.original.artifact.trust if isinstance(self.original, SavedModel) else Trust(True, False, False)
        evaluates = self._trainable is not None and not self.training
        # As bytes: multiprocessing would move tensors into shared memory, behind the caller's back.
        weights = safetensors.torch.save(tensors)
        cache = self._own.selection.config.cache
        return _unpickled, (manifest, files, weights, cache, trust.plain, evaluates, trust.screened, signed)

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


def _wrapped(program: Router) -> CompiledModel:
    return _named(type(program.model).__name__)(program)


def _restored(program: Dispatcher) -> CompiledModel:
    """Wrap a loaded program. If it came with the model's Python code, it can still train or run in parts."""
    model, config = program.model, program.selection.config
    if config.training or config.gradients:
        return _wrapped(Trainable(model, config, program if program.variants.table.source.training else None))
    return _wrapped(Fallback(model, config, _wrapped, program) if may_run_in_parts(model, config) else program)


@functools.lru_cache(maxsize=256)
def _named(name: str) -> type[CompiledModel]:
    """A subclass with the model's name, by which libraries such as transformers tell what a model is for."""
    return type(name, (CompiledModel,), {"__module__": __name__})


# Pickles name the next three functions by this module, so they cannot move or be renamed.
@torch.inference_mode(False)
def _unpickled(
    manifest: Manifest,
    files: dict[str, bytes],
    weights: bytes,
    cache: bool,
    plain: bool = False,
    evaluates: bool = False,
    screened: bool = False,
    signed: bool = True,
) -> CompiledModel:
    # Unpickling skips validation, and an earlier release had plain dicts in the place of some records.
    manifest = Manifest.model_validate(manifest.model_dump(warnings=False))
    tensors = {name: tensor.clone() for name, tensor in safetensors.torch.load(weights).items()}  # See `WeightWatch`.
    bundle = Bundle(manifest, files, tensors, signed)
    overrides = {"cache": cache, "target": manifest.config.get("target")}  # A copy is for the same machine.
    compiled = _restored(program_from(bundle, "a pickle", overrides, Trust(True, screened, plain)))
    return compiled.eval() if evaluates else compiled


def _compiled_again(model: bytes, config: Config) -> CompiledModel:
    return compile(pickle.loads(model), config)


def _trainable_again(model: nn.Module, fields: dict[str, Any], flipped: list[nn.Module] | None) -> CompiledModel:
    trainable = Trainable(model, Config(**fields))
    trainable.flipped = flipped
    return _wrapped(trainable)


def _forward_of(program: Router) -> Callable[..., Any]:
    """A forward with the model's own signature, which libraries inspect to decide what to pass."""

    call, is_grad_enabled, model = program.call, torch.is_grad_enabled, weakref.ref(program.model)
    is_for_inference = not isinstance(program, Trainable)

    def forward(*args: Any, **kwargs: Any) -> Any:
        if is_grad_enabled() and is_for_inference:
            note_call_with_gradients_on(model)
        return call(args, kwargs)

    own = {name: value for name, value in own_attributes(program.model).items() if name == "forward"}
    vars(forward).update(__signature__=Binder(program.model).signature, hal_replaces=(program.model, own))
    return forward


def _assigned_as_forward(module: nn.Module, name: str, child: nn.Module) -> nn.Module | None:
    """`model.forward = hal.compile(model)` would only add a child module, and the class's own forward would run."""
    if name != "forward" or not isinstance(child, CompiledModel):
        return None
    vars(module)["forward"] = child.forward
    message = "a compiled model was assigned to forward, so its own forward is put there, beside an empty child module"
    warnings.warn(HalWarning(message, code="assigned-forward", help="write model.forward = fast.forward"), stacklevel=3)
    return nn.Identity().eval()


register_module_module_registration_hook(_assigned_as_forward)  # type: ignore[arg-type]
