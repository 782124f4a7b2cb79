"""The strategy."""

from __future__ import annotations

import inspect
import traceback
from typing import Any, Callable

import torch
from lightning.pytorch import LightningModule, Trainer
from lightning.pytorch.accelerators import CPUAccelerator, CUDAAccelerator
from lightning.pytorch.plugins import MixedPrecision
from lightning.pytorch.strategies import SingleDeviceStrategy
from torch import nn

from hal.api.configuring import ConfigLike, resolve_config
from hal.compiler.selection import select
from hal.errors import ConfigError
from hal.frontend.isolation import isolated
from hal.frontend.source import Source
from hal.integrations.lightning.accelerators import with_device_of_trainer
from hal.integrations.lightning.modules import CompiledModules
from hal.integrations.lightning.steps import WholeSteps
from hal.jobs.auto import AUTO, check_auto
from hal.report import Report

_OF_THE_TRAINER = ("inputs", "training", "gradients", "optimizer", "target")


class HalStrategy(SingleDeviceStrategy):  # type: ignore[misc]
    """Takes a config as `hal.compile` does. Building it, or a `Trainer` with it, touches no device."""

    strategy_name = "hal"

    def __init__(self, config: ConfigLike = None, **overrides: Any) -> None:
        super().__init__()
        self.config = resolve_config(config, overrides)
        for name in (name for name in _OF_THE_TRAINER if name in self.config.model_fields_set):
            raise ConfigError(f"{name} does not apply to a strategy", code="not-supported", help="remove it")
        self._compiled: Any = None

    @property
    def reports(self) -> dict[str, Report]:
        """By name, for each module or step that was compiled. The `LightningModule` itself has the name ""."""
        return dict(self._compiled.reports) if self._compiled else {}

    def _configure_launcher(self) -> None:
        """A `Trainer` calls this as it is built. Only then can its arguments be told from its automatic choices."""
        code = inspect.unwrap(Trainer.__init__).__code__
        given = next(frame.f_locals for frame, _ in traceback.walk_stack(None) if frame.f_code is code)
        own = vars(self).setdefault("_own_config", self.config)  # Without the device of an earlier Trainer.
        self.config = with_device_of_trainer(own, self.accelerator, given)

    def connect(self, model: LightningModule) -> None:
        if model is not self.lightning_module:
            self._compiled = None
        super().connect(model)

    def setup_environment(self) -> None:
        """`fit`, `validate`, `test` and `predict` each begin here."""
        if self.config.backend == AUTO:
            check_auto(self.config.model_copy(update={"gradients": True}))
        selection = select(self.config)
        if selection.plugin.backend.training:
            selection = select(self.config.model_copy(update={"training": True}))
        with isolated():
            device = selection.assert_available(selection.checked().request(Source(nn.Identity()))).name
        self._root_device = torch.device(device if device.startswith("cuda") and torch.cuda.is_available() else "cpu")
        self.accelerator = CUDAAccelerator() if self._root_device.type == "cuda" else CPUAccelerator()
        if isinstance(self.precision_plugin, MixedPrecision):  # It was made for the Trainer's own choice.
            self.precision_plugin.device = self._root_device.type

    def setup(self, trainer: Trainer) -> None:
        """By now the module has all its parts, and its optimizers."""
        super().setup(trainer)
        backend, is_fitting = select(self.config).plugin.backend, trainer.state.fn == "fit"
        if not backend.training:
            self._compiled = self._compiled or CompiledModules(self.lightning_module, self.config)
            self._compiled.gradients = is_fitting or not (backend.needs_model or self.config.quantize)
            select(self.config.model_copy(update={"gradients": self._compiled.gradients})).checked()
            return
        if isinstance(self.precision_plugin, MixedPrecision):
            message = f"the {backend.name} backend has no mixed precision"
            raise ConfigError(message, code="not-supported", help="give the strategy precision=, and not the Trainer")
        self._compiled = self._compiled or WholeSteps(self.lightning_module, self.config)
        if is_fitting:
            self._compiled.prepare_training(trainer)

    def training_step(self, *args: Any, **kwargs: Any) -> Any:
        return self._compiled.step(super().training_step, args, kwargs)

    def validation_step(self, *args: Any, **kwargs: Any) -> Any:
        return self._compiled.step(super().validation_step, args, kwargs)

    def test_step(self, *args: Any, **kwargs: Any) -> Any:
        return self._compiled.step(super().test_step, args, kwargs)

    def predict_step(self, *args: Any, **kwargs: Any) -> Any:
        return self._compiled.step(super().predict_step, args, kwargs)

    def backward(self, *args: Any, **kwargs: Any) -> Any:
        return self._compiled.backward(super().backward, args, kwargs)

    def optimizer_step(self, optimizer: Any, closure: Callable[[], Any], *args: Any, **kwargs: Any) -> Any:
        if isinstance(self._compiled, WholeSteps):
            return closure()
        return super().optimizer_step(optimizer, closure, *args, **kwargs)

    def teardown(self) -> None:
        if isinstance(self._compiled, WholeSteps):
            self._compiled.close()
        super().teardown()
