"""`HalStrategy`: Lightning's `Trainer` on hal's backends."""

from __future__ import annotations

import inspect
import traceback
from typing import Any, Callable, Mapping

import torch
from lightning.pytorch import LightningModule, Trainer
from lightning.pytorch.accelerators import Accelerator, CPUAccelerator, CUDAAccelerator, MPSAccelerator
from lightning.pytorch.plugins import MixedPrecision
from lightning.pytorch.strategies import SingleDeviceStrategy
from torch import nn

from hal.api.configuring import ConfigLike, resolve_config
from hal.compiler.selection import select
from hal.config.schema import Config
from hal.errors import ConfigError
from hal.frontend.isolation import isolated
from hal.frontend.source import Source
from hal.integrations.lightning.modules import CompiledModules
from hal.integrations.lightning.steps import WholeSteps
from hal.jobs.auto import AUTO, check_auto
from hal.registry.loading import registry
from hal.report import Report

_OF_THE_TRAINER = ("inputs", "training", "gradients", "optimizer", "target")
"""Config fields that the `Trainer` decides."""
_DEVICE_KINDS = {CPUAccelerator: ("cpu",), CUDAAccelerator: ("cuda",), MPSAccelerator: ("mps", "metal")}


class HalStrategy(SingleDeviceStrategy):  # type: ignore[misc]
    """Takes a config as `hal.compile` does. No device is touched until the `Trainer` runs."""

    strategy_name = "hal"

    def __init__(self, config: ConfigLike = None, **overrides: Any) -> None:
        super().__init__()
        self.config = resolve_config(config, overrides)
        for name in (name for name in _OF_THE_TRAINER if name in self.config.model_fields_set):
            raise ConfigError(f"{name} does not apply to a strategy", code="not-supported", help="remove it")
        self._compiled: Any = None

    @property
    def reports(self) -> dict[str, Report]:
        """The report of each compiled module or step, by name. The `LightningModule` itself has the name ""."""
        return dict(self._compiled.reports) if self._compiled else {}

    def _configure_launcher(self) -> None:
        """A `Trainer` calls this as it is built. Only then can the user's arguments be told from its defaults."""
        code = inspect.unwrap(Trainer.__init__).__code__
        given = next(frame.f_locals for frame, _ in traceback.walk_stack(None) if frame.f_code is code)
        own = self.__dict__.setdefault("_own_config", self.config)  # Without the device of an earlier Trainer.
        self.config = _with_device_of_trainer(own, self.accelerator, given)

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
        if isinstance(self.precision_plugin, MixedPrecision):  # The Trainer made it for the device that it chose.
            self.precision_plugin.device = self._root_device.type

    def setup(self, trainer: Trainer) -> None:
        """Choose how to compile, now that the module has all its submodules and its optimizers."""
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


def _with_device_of_trainer(config: Config, accelerator: Accelerator, given: Mapping[str, Any]) -> Config:
    """The config with the device that the `Trainer`'s arguments ask for, if they ask for any. Raises on a conflict."""
    is_counted = given["devices"] != "auto"
    devices = accelerator.get_parallel_devices(accelerator.parse_devices(given["devices"])) if is_counted else []
    if len(devices) > 1 or given["num_nodes"] > 1:
        help = "remove devices and num_nodes; for many processes, wrap a compiled model in DistributedDataParallel"
        raise ConfigError(
            "the strategy uses one device, but the Trainer asks for more", code="not-supported", help=help
        )
    names_index = isinstance(given["devices"], (list, tuple)) or "," in str(given["devices"])
    if (given["accelerator"] == "auto" and not names_index) or config.backend == AUTO:
        return config
    backend = registry().find(config.backend).backend
    kinds = next((kinds for cls, kinds in _DEVICE_KINDS.items() if isinstance(accelerator, cls)), ())
    kind = next((kind for kind in kinds if kind in backend.device_kinds), None)
    own_kind, _, own_index = (config.device or "").partition(":")
    # The CPU is also the host of any device that PyTorch's own tensors cannot be on.
    if isinstance(accelerator, CPUAccelerator) and (kind is None or own_kind not in ("", "cuda")):
        return config
    if kind is None:
        asked = type(accelerator).__name__
        message = f"the Trainer asks for {asked}, but the {backend.name} backend has no such device"
        raise ConfigError(message, code="not-supported", help="remove accelerator, and give the strategy device=")
    index = str(devices[0].index) if names_index else own_index
    asked = f"{kind}:{index}" if index else kind
    if own_kind not in ("", kind) or own_index not in ("", index):
        message = f"the Trainer asks for {asked}, but the strategy's device is {config.device}"
        raise ConfigError(message, code="invalid-value", help="name the device in only one of the two")
    return config.model_copy(update={"device": asked})
