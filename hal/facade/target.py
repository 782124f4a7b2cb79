"""A config, resolved to a backend, its options and a device."""

from __future__ import annotations

from dataclasses import dataclass, field
from typing import Any

import torch
from pydantic import ValidationError
from torch import nn

from hal.config.schema import Config, from_source
from hal.contract.options import Options, explain
from hal.contract.records import Backend, Device, Finding
from hal.contract.request import Request
from hal.errors import ConfigError, HalError, PluginError, UnavailableError
from hal.registry.calls import Plugin
from hal.registry.discovery import assert_usable, choose_device
from hal.registry.loading import registry


@dataclass
class Target:
    """Where and how to compile. `problems` holds what is wrong with the config, whatever the model."""

    config: Config
    plugin: Plugin
    options: Options | None = None
    device: Device | None = None
    absence: HalError | None = None
    """Why there is no device. It is raised only once the config is known to be right."""
    problems: list[HalError] = field(default_factory=list)
    preferred_route: str | None = None

    @property
    def precision(self) -> torch.dtype | None:
        """The dtype that the core converts the model to, if any."""
        precision = self.config.precision
        mixed = precision in self.plugin.backend.mixed_precisions
        return None if precision is None or mixed else getattr(torch, precision)

    def request(self, model: nn.Module, **fields: Any) -> Request:
        """A request for this target."""
        timeout = self.config.timeout or self.plugin.backend.timeout
        return Request(model, self.config, self.options, self.device, timeout, **fields)

    def validate(self, request: Request) -> list[Finding]:
        """The backend's findings; its errors say where the config came from."""
        findings = self.plugin.validate(request)
        for finding in findings:
            if isinstance(finding, ConfigError):
                from_source(finding, self.config.source)
        return findings

    def assert_available(self, request: Request) -> Device:
        """The device; or the backend's own reason that it cannot run, which is more precise than the core's."""
        if self.absence is not None and self.absence.code != "no-device":
            raise self.absence
        self.plugin.assert_available(request)
        if self.device is None:
            raise self.absence or UnavailableError("there is no device")
        assert_usable(self.device)
        return self.device


def resolve_target(config: Config) -> Target:
    """Find the backend, or raise; then gather every problem with the rest."""
    try:
        plugin = registry().find(config.backend)
    except HalError as error:
        from_source(error, config.source)
        raise
    backend = plugin.backend
    target = Target(config, plugin)
    with plugin.translating("config", PluginError):
        try:
            target.options = backend.options.model_validate(config.options)
        except ValidationError as failure:
            target.problems += explain(failure, backend.options, f"{backend.name} option")
    target.problems += _beyond_abilities(config, backend)
    try:
        target.device = choose_device(plugin, config.device)
    except ConfigError as error:
        target.problems.append(error)
    except HalError as error:
        target.absence = error
    for problem in target.problems:
        from_source(problem, config.source).backend = backend.name
    return target


def _beyond_abilities(config: Config, backend: Backend) -> list[HalError]:
    problems: list[HalError] = []

    def refuse(what: str, help: str) -> None:
        problems.append(ConfigError(f"the {backend.name} backend {what}", code="not-supported", help=help))

    if config.precision is not None and config.precision not in backend.precisions:
        refuse(f"cannot compute in {config.precision}", f"use a precision from: {', '.join(backend.precisions)}")
    if config.fallback and not backend.fallback:
        refuse("cannot run part of a model in PyTorch", "remove fallback=True")
    if (config.training or config.optimizer is not None) and not backend.training:
        able = [name for name, plugin in registry().backends.items() if plugin.backend.training]
        others = f", or use a backend that trains: {', '.join(able)}" if able else ""
        refuse("does not support training", f"remove training and optimizer{others}")
    elif config.optimizer is not None and not config.training:
        problems.append(
            ConfigError("an optimizer is given, but training is off", code="invalid-value", help="add training=True")
        )
    return problems
