"""Lightning's `Trainer` on hal's backends. A step's Python runs as it is; the modules that it calls are compiled."""

from __future__ import annotations

import functools
import warnings
from contextlib import ExitStack, contextmanager
from typing import Any, Callable, Iterator, NoReturn

import torch
from lightning.pytorch import LightningModule
from lightning.pytorch.accelerators import CPUAccelerator, CUDAAccelerator
from lightning.pytorch.plugins import MixedPrecision
from lightning.pytorch.strategies import SingleDeviceStrategy
from torch import nn
from torchmetrics import Metric

from hal.api.auto import AUTO, check_auto
from hal.api.compiled import CompiledModel, compile
from hal.api.configuring import ConfigLike, resolve_config
from hal.api.methods import Watch
from hal.compiler.refusals import as_refusal
from hal.compiler.report import Report
from hal.compiler.selection import select
from hal.errors import ConfigError, HalError, HalWarning
from hal.model.calls import has_own_call
from hal.model.isolation import is_isolated, isolated, patched, patched_attributes
from hal.model.source import Source
from hal.torch_internals import COMPILED_CALL, HOOK_TABLES, call_with_hooks

__all__ = ["HalStrategy"]

_OF_THE_TRAINER = ("inputs", "training", "gradients", "optimizer", "target")


class HalStrategy(SingleDeviceStrategy):  # type: ignore[misc]
    """Takes a config as `hal.compile` does. Building it, or a `Trainer` with it, touches no device."""

    strategy_name = "hal"

    def __init__(self, config: ConfigLike = None, **overrides: Any) -> None:
        super().__init__()
        self.config = resolve_config(config, overrides)
        for name in (name for name in _OF_THE_TRAINER if name in self.config.model_fields_set):
            raise ConfigError(f"{name} does not apply to a strategy", code="not-supported", help="remove it")
        self._compiled: dict[nn.Module, CompiledModel | None] = {}
        """None for a module whose own code runs in PyTorch, around its children."""
        self._watched: set[str] = set()
        self._watch: Watch | None = None
        self._gradients, self._is_compiling = True, False

    @property
    def reports(self) -> dict[str, Report]:
        """By name, for each module that was compiled. The `LightningModule` itself has the name ""."""
        modules = self.lightning_module.named_modules() if self.lightning_module else ()
        return {name: found.report for name, module in modules if (found := self._compiled.get(module)) is not None}

    def connect(self, model: LightningModule) -> None:
        if model is not self.lightning_module:
            self._compiled, self._watched = {}, set()
        super().connect(model)

    def setup_environment(self) -> None:
        """`fit`, `validate`, `test` and `predict` each begin here."""
        if self.config.backend == AUTO:
            check_auto(self.config.model_copy(update={"gradients": True}))
        selection = select(self.config).checked()
        with isolated():
            device = selection.assert_available(selection.request(Source(nn.Identity()))).name
        self._root_device = torch.device(device if device.startswith("cuda") and torch.cuda.is_available() else "cpu")
        self.accelerator = CUDAAccelerator() if self._root_device.type == "cuda" else CPUAccelerator()
        if isinstance(self.precision_plugin, MixedPrecision):  # It was made for the Trainer's own choice.
            self.precision_plugin.device = self._root_device.type
        is_fitting = self.lightning_module is not None and self.lightning_module.trainer.state.fn == "fit"
        self._gradients = is_fitting or not (selection.plugin.backend.needs_model or self.config.quantize)
        select(self.config.model_copy(update={"gradients": self._gradients})).checked()

    def training_step(self, *args: Any, **kwargs: Any) -> Any:
        return self._step(super().training_step, args, kwargs)

    def validation_step(self, *args: Any, **kwargs: Any) -> Any:
        return self._step(super().validation_step, args, kwargs)

    def test_step(self, *args: Any, **kwargs: Any) -> Any:
        return self._step(super().test_step, args, kwargs)

    def predict_step(self, *args: Any, **kwargs: Any) -> Any:
        return self._step(super().predict_step, args, kwargs)

    def backward(self, *args: Any, **kwargs: Any) -> Any:
        with self._compiling():  # An activation checkpoint calls its modules again.
            return super().backward(*args, **kwargs)

    @contextmanager
    def _compiling(self) -> Iterator[ExitStack]:
        """Outside it the module is as it was, so it copies, pickles and exports as ever."""
        with ExitStack() as stack:
            if not self._is_compiling:
                stack.enter_context(patched(self, "_is_compiling", True))
                for module in filter(_is_worth_compiling, self.lightning_module.modules()):
                    stack.enter_context(patched_attributes(module, self._entries(module)))
            yield stack

    def _step(self, step: Callable[..., Any], args: Any, kwargs: Any) -> Any:
        """The first of each kind is watched, unless the user's own compiled models would look like PyTorch's work."""
        root, name = self.lightning_module, step.__name__
        with self._compiling() as stack:
            if name in self._watched or any(isinstance(module, CompiledModel) for module in root.modules()):
                return step(*args, **kwargs)
            self._watch = watch = stack.enter_context(Watch(root, root, name, self.config.backend))
            stack.callback(setattr, self, "_watch", None)
            result = step(*args, **kwargs)
        self._watched.add(name)
        if watch.uncompiled:
            message = f"{name} computes with weights outside any compiled module, in PyTorch: {watch.uncompiled}"
            warnings.warn(HalWarning(message, code="uncompiled-method", help="move that into a module"), stacklevel=2)
        return result

    def _entries(self, module: nn.Module) -> dict[str, Any]:
        """Its forward can stand for its call only if nothing lies between the two."""
        if any(vars(module)[table] for table in HOOK_TABLES) or has_own_call(module) or "forward" in vars(module):
            return {COMPILED_CALL: functools.partial(self._call, module, functools.partial(call_with_hooks, module))}
        forward = functools.update_wrapper(functools.partial(self._call, module, module.forward), module.forward)
        vars(forward)["hal_replaces"] = (module, {})
        return {"forward": forward}

    def _call(self, module: nn.Module, own: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        if is_isolated() or self._compiled.get(module, module) is None:
            return own(*args, **kwargs)
        _HIDDEN.was_used = False
        try:
            with ExitStack() as stack:
                for each in (each for each in module.modules() if isinstance(each, LightningModule)):
                    stack.enter_context(patched_attributes(each, {"_trainer": _HIDDEN}))
                if self._watch is not None:
                    stack.enter_context(self._watch.paused())
                if (compiled := self._compiled.get(module)) is None:
                    compiled = self._compiled[module] = compile(module, self.config, gradients=self._gradients)
                return compiled(*args, **kwargs)
        except HalError as error:
            if not (_HIDDEN.was_used or (self.config.fallback and as_refusal(error))):
                raise
            why = "it uses the trainer, as to log" if _HIDDEN.was_used else error.message
        self._compiled[module] = None
        message = (
            f"{type(module).__name__}.forward runs in PyTorch, and only the modules that it calls are compiled: {why}"
        )
        warnings.warn(HalWarning(message, code="fallback", help="move the arithmetic into one module"), stacklevel=2)
        return own(*args, **kwargs)


def _is_worth_compiling(module: nn.Module) -> bool:
    if type(module).forward in (nn.Module.forward, LightningModule.forward) or isinstance(module, Metric):
        return False
    return next(module.parameters(), None) is not None and not any(map(_must_be_called, module.modules()))


def _must_be_called(module: nn.Module) -> bool:
    """A user's forward hook is likely there to hand features to the step."""
    hooks = vars(module)[HOOK_TABLES[1]].values()
    is_hooked = any(not str(getattr(hook, "__module__", "")).startswith(("torch.", "transformers.")) for hook in hooks)
    return is_hooked or isinstance(module, CompiledModel)


class _HiddenTrainer:
    """A compiled forward could not follow what it read from the trainer, such as the epoch; nor could it log."""

    __slots__ = ("was_used",)

    def __getattr__(self, name: str) -> NoReturn:
        if name.startswith("__"):
            raise AttributeError(name)
        self.was_used = True
        raise RuntimeError(f"forward reads trainer.{name}")

    def __deepcopy__(self, memo: Any) -> _HiddenTrainer:
        return self


_HIDDEN = _HiddenTrainer()
