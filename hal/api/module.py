"""`CompiledModel`: the module that `hal.compile` and `hal.load` return."""

from __future__ import annotations

import copy
import functools
import os
import warnings
import weakref
from pathlib import Path
from typing import Any, Callable, Mapping, NoReturn, Protocol, Sequence

import safetensors.torch
import torch
from torch import Tensor, nn

from hal._torch.eager import GLOBAL_HOOKS, MODULE_TABLES, call_with_hooks, hook_tables_in, move_with
from hal._torch.patches import register_hooks
from hal.api.configuring import config_fields
from hal.api.methods import attribute_of, close_when_idle
from hal.api.precompiling import Largest, precompile
from hal.api.saving import bundle_of, pickled_source, refuse_own_generation, unsaveable
from hal.dispatch.dispatcher import Dispatcher
from hal.dispatch.variants import Variants
from hal.errors import ConfigError, HalError, HalWarning, InputError, closed_error, suggest
from hal.frontend.calls import Binder
from hal.frontend.isolation import is_isolated, isolated
from hal.frontend.saved import SavedModel
from hal.frontend.shadow import own_attributes, trained_by_hand
from hal.integrations.transformers.compiled import compile_generation, prepare_generation
from hal.integrations.transformers.saved import generator_of
from hal.integrations.transformers.wrappers import generates
from hal.jobs.auto import Chooser
from hal.jobs.forward.lost_gradients import note_call_with_gradients_on, set_to_eval
from hal.jobs.partial.program import PartialProgram
from hal.jobs.partial.router import Fallback, Whole
from hal.jobs.train.router import Trainable
from hal.pickles import rebuild
from hal.report import Report
from hal.stages import interruptible
from hal.store import folder
from hal.store.artifact import Trust
from hal.store.manifest import Bundle
from hal.store.stripping import stripped


class Router(Protocol):
    """Receives a compiled model's calls: a `Dispatcher`, or a `Chooser`, `Fallback` or `Trainable` in front of some."""

    model: nn.Module

    def call(self, args: Sequence[Any], kwargs: Mapping[str, Any]) -> Any: ...

    def update(self, **how: bool) -> None: ...

    def close(self) -> None: ...


class CompiledModel(nn.Module):
    """Takes the model's arguments and returns its results. Weights and data attributes are the model's own."""

    _program: Router

    def __init__(self, router: Router) -> None:
        super().__init__()
        self.training = False
        vars(self).update({name: vars(router.model)[name] for name in MODULE_TABLES})
        vars(self).update(_program=router, forward=_forward_of(router))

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
        """False, unless the model was compiled with `gradients` or `training`."""
        return bool(self._trainable and self._trainable.training)

    @training.setter
    def training(self, mode: bool) -> None:
        vars(self)["training"] = mode

    @property  # type: ignore[misc]
    def __class__(self) -> Any:
        """With `gradients`, the model's own class, from which trainers learn the labels' names and how to save."""
        return type(self.original if self._trainable and self._trainable.config.gradients else self)

    def ir(self, stage: str) -> str:
        """The IR, at `stage`, of the program that ran last."""

        def emit(variants: Variants) -> str | None:
            variant = variants.latest()
            with isolated():
                return variant.ir(variants.table.source, stage.lower())

        if isinstance(self._own, PartialProgram):
            return self._own.ir(stage)
        dispatcher = self._dispatcher()
        backend = dispatcher.selection.plugin.backend
        text = dispatcher.change(emit) if stage.lower() in backend.ir_stages else None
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

        Other threads may call the model meanwhile. `progress` gets the number of programs done, and their total.
        With `generate`, compile for a generation with those arguments instead. A target needs that, since its code
        cannot be called here.
        """
        if generate is not None:
            return compile_generation(self, generate)
        return precompile(self._dispatcher(), {} if up_to is None else up_to, progress)

    def refresh(self) -> None:
        """Capture the model again, at the next call: after a change that hal cannot see, as to the environment."""
        self._program.update(recapture=True)

    @interruptible()
    def save(self, path: str | os.PathLike[str], processor: Any = None) -> None:
        """Write an artifact, a folder for `hal.load`, with every variant compiled so far and every bucket.

        `processor` is a tokenizer or a processor from transformers, to keep in the artifact. A model that
        can generate, and has compiled nothing yet, first compiles generation.
        """
        try:
            folder.check_destination(Path(path).expanduser())
            saves_model = isinstance(self._own, Dispatcher) and self._own.selection.plugin.backend.needs_model
            if generates(self.original) and not (self.report.inputs or saves_model):  # A pickle needs no program.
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

        def refuse(*args: Any, **kwargs: Any) -> NoReturn:
            raise closed_error()

        if not close_when_idle(self._program):  # Only the methods that are running may still call the program.
            vars(self)["forward"] = functools.update_wrapper(refuse, vars(self)["forward"])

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
        if self._trainable and self._trainable.config.gradients:  # The weights are arguments, so they may move.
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
        """The dispatcher or the partial program that ran last; or a `Chooser` that has not chosen yet."""
        router: Any = self._program
        program = router.current if isinstance(router, (Fallback, Trainable)) else router
        return program.chosen or program if isinstance(program, Chooser) else program

    @property
    def _trainable(self) -> Trainable | None:
        router = vars(self).get("_program")
        return router if isinstance(router, Trainable) else None

    def _bundle(self, **how: Any) -> Bundle:
        make = functools.partial(bundle_of, **how)
        return self._trainable.saved(make) if self._trainable else self._dispatcher().change(make)

    def _dispatcher(self) -> Dispatcher:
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
            model = generator_of(model)
        return attribute_of(model, name, vars(self)["forward"], self.report.backend, self._program)

    def __setattr__(self, name: str, value: Any) -> None:
        if "_program" not in vars(self) or name in vars(self) or name.startswith("_"):
            object.__setattr__(self, name, value)
        else:
            setattr(self.original, name, value)
            self._program.update()

    def __deepcopy__(self, memo: Any) -> Any:
        if is_isolated():  # hal is copying a model that refers to this one, as through the owner of a hook.
            return self
        kind, arguments = self._recipe()
        if kind == "model":
            return rebuild(kind, {**arguments, "model": copy.deepcopy(self.original, memo)})
        return rebuild(kind, copy.deepcopy(arguments, memo))

    def __reduce_ex__(self, protocol: Any) -> Any:
        kind, arguments = self._recipe()
        if isinstance(self._own, PartialProgram):
            arguments["model"] = pickled_source(self.original)
        return rebuild, (kind, arguments)

    def _recipe(self) -> tuple[str, dict[str, Any]]:
        """The arguments of `rebuild` that make a copy: the compiled programs, or else the model and its config."""
        if isinstance(self._own, (Chooser, PartialProgram)):
            return "model", {"model": self.original, "config": config_fields(self._own.config)}
        if self._trainable and not self._trainable.by_backend:
            # As objects, not bytes, so that an optimizer in the same pickle is still the copy's optimizer.
            model, config = self._trainable.portable()
            return "trainable", {"model": model, "config": config, "flipped": self._trainable.flipped}
        bundle = self._bundle(with_model=True)
        trust = self.original.artifact.trust if isinstance(self.original, SavedModel) else Trust(True, False, False)
        return "programs", {
            "manifest": bundle.manifest.model_dump(),
            "files": bundle.files,
            # As bytes: multiprocessing would move tensors into shared memory, behind the caller's back.
            "weights": safetensors.torch.save(bundle.tensors),
            "signed": bundle.signed,
            "screened": trust.screened,
            "plain": trust.plain,
            "cache": self._own.selection.config.cache,
            "evaluates": self._trainable is not None and not self.training,
        }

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


def wrap(router: Router) -> CompiledModel:
    """The compiled model whose calls go to `router`."""
    return _subclass_named(type(router.model).__name__)(router)


@functools.lru_cache(maxsize=256)
def _subclass_named(name: str) -> type[CompiledModel]:
    """A subclass with the model's name, by which libraries such as transformers tell what a model is for."""
    return type(name, (CompiledModel,), {"__module__": __name__})


def _forward_of(router: Router) -> Callable[..., Any]:
    """A forward with the model's own signature, which libraries inspect to decide what to pass."""
    call, is_grad_enabled, model = router.call, torch.is_grad_enabled, weakref.ref(router.model)
    is_for_inference = not isinstance(router, Trainable)

    def forward(*args: Any, **kwargs: Any) -> Any:
        if is_grad_enabled() and is_for_inference:
            note_call_with_gradients_on(model)
        return call(args, kwargs)

    own = {name: value for name, value in own_attributes(router.model).items() if name == "forward"}
    vars(forward).update(__signature__=Binder(router.model).signature, hal_replaces=(router.model, own))
    return forward


def _assigned_as_forward(module: nn.Module, name: str, child: nn.Module) -> nn.Module | None:
    """`model.forward = hal.compile(model)` would only add a child module, and the class's own forward would run."""
    if name != "forward" or not isinstance(child, CompiledModel):
        return None
    vars(module)["forward"] = child.forward
    message = "a compiled model was assigned to forward, so its own forward is put there, beside an empty child module"
    warnings.warn(HalWarning(message, code="assigned-forward", help="write model.forward = fast.forward"), stacklevel=3)
    return nn.Identity().eval()


register_hooks("submodules", _assigned_as_forward)
