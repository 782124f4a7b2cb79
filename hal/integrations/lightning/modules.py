"""For a backend that runs graphs, a step's Python runs as it is, and the modules that it calls are compiled."""

from __future__ import annotations

import functools
import warnings
from contextlib import ExitStack, contextmanager, nullcontext
from typing import Any, Callable, Iterator

from lightning.pytorch import LightningModule
from torch import nn
from torchmetrics import Metric

from hal._torch.eager import COMPILED_CALL, HOOK_TABLES, call_with_hooks
from hal._torch.patches import patched, patched_attributes
from hal.api.compiling import compile
from hal.api.methods import Watch
from hal.api.module import CompiledModel
from hal.config.schema import Config
from hal.errors import HalError, HalWarning
from hal.frontend.calls import has_own_call
from hal.frontend.isolation import is_isolated
from hal.integrations.lightning.hiding import WAS_USED, trainer_hidden
from hal.jobs.partial.refusals import as_refusal
from hal.report import Report


class CompiledModules:
    """The compiled submodules of one `LightningModule`."""

    def __init__(self, root: LightningModule, config: Config) -> None:
        self._root, self._config = root, config
        self._compiled: dict[nn.Module, CompiledModel | None] = {}
        """None for a module whose own code runs in PyTorch, around its children."""
        self._watched: set[str] = set()
        self._watch: Watch | None = None
        self.gradients, self._is_compiling = True, False

    @property
    def reports(self) -> dict[str, Report]:
        """The report of each compiled module, by name."""
        modules = self._root.named_modules()
        return {name: found.report for name, module in modules if (found := self._compiled.get(module)) is not None}

    def backward(self, backward: Callable[..., Any], args: Any, kwargs: Any) -> Any:
        """Run the backward with the modules compiled, since activation checkpointing calls them again."""
        with self._compiling():
            return backward(*args, **kwargs)

    @contextmanager
    def _compiling(self) -> Iterator[ExitStack]:
        """Send the modules' calls to compiled code. Outside this context they copy, pickle and export as usual."""
        with ExitStack() as stack:
            if not self._is_compiling:
                stack.enter_context(patched(self, "_is_compiling", True))
                for module in filter(_is_worth_compiling, self._root.modules()):
                    stack.enter_context(patched_attributes(module, self._replacements(module)))
            yield stack

    def step(self, step: Callable[..., Any], args: Any, kwargs: Any) -> Any:
        """Run a step. The first of each kind is watched for uncompiled work, unless the user compiled a submodule."""
        root, name = self._root, step.__name__
        with self._compiling() as stack:
            if name in self._watched or any(isinstance(module, CompiledModel) for module in root.modules()):
                return step(*args, **kwargs)
            self._watch = watch = stack.enter_context(Watch(root, root, name, self._config.backend))
            stack.callback(setattr, self, "_watch", None)
            result = step(*args, **kwargs)
        self._watched.add(name)
        if watch.uncompiled:
            message = f"{name} computes with weights outside any compiled module, in PyTorch: {watch.uncompiled}"
            warnings.warn(HalWarning(message, code="uncompiled-method", help="move that into a module"), stacklevel=2)
        return result

    def _replacements(self, module: nn.Module) -> dict[str, Any]:
        """The attributes that redirect a module's calls. Replacing forward is enough only if it has no hooks."""
        if any(vars(module)[table] for table in HOOK_TABLES) or has_own_call(module) or "forward" in vars(module):
            return {COMPILED_CALL: functools.partial(self._call, module, functools.partial(call_with_hooks, module))}
        forward = functools.update_wrapper(functools.partial(self._call, module, module.forward), module.forward)
        vars(forward)["hal_replaces"] = (module, {})
        return {"forward": forward}

    def _call(self, module: nn.Module, eager: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        if is_isolated() or self._compiled.get(module, module) is None:
            return eager(*args, **kwargs)
        try:
            with trainer_hidden(module), self._watch.paused() if self._watch else nullcontext():
                if (compiled := self._compiled.get(module)) is None:
                    compiled = self._compiled[module] = compile(module, self._config, gradients=self.gradients)
                return compiled(*args, **kwargs)
        except HalError as error:
            if not (WAS_USED.is_set() or (self._config.fallback and as_refusal(error))):
                raise
            why = "it uses the trainer, as to log" if WAS_USED.is_set() else error.message
        self._compiled[module] = None
        name = type(module).__name__
        message = f"{name}.forward runs in PyTorch, and only the modules that it calls are compiled: {why}"
        warnings.warn(HalWarning(message, code="fallback", help="move the arithmetic into one module"), stacklevel=2)
        return eager(*args, **kwargs)


def _is_worth_compiling(module: nn.Module) -> bool:
    if type(module).forward in (nn.Module.forward, LightningModule.forward) or isinstance(module, Metric):
        return False
    return next(module.parameters(), None) is not None and not any(map(_must_be_called, module.modules()))


def _must_be_called(module: nn.Module) -> bool:
    """Whether the module's Python must run: it is compiled already, or a user's hook may pass the step features."""
    hooks = vars(module)[HOOK_TABLES[1]].values()
    is_hooked = any(not str(getattr(hook, "__module__", "")).startswith(("torch.", "transformers.")) for hook in hooks)
    return is_hooked or isinstance(module, CompiledModel)
