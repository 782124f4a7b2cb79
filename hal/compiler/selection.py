"""What a config selects: a backend, its options, a device and the routes to try."""

from __future__ import annotations

from contextlib import suppress
from dataclasses import dataclass, field, replace
from typing import TYPE_CHECKING, Any, Collection, Sequence

import torch
from pydantic import ValidationError
from torch import Tensor, nn

from hal._torch.tracing import require_graphs
from hal.compiler.exporting import check_export
from hal.config.schema import Config, first_of, from_source
from hal.contract.options import Options, explain, without_mistakes
from hal.contract.records import Backend, Device, Finding
from hal.contract.request import LazyGraph, Request
from hal.deadline import Deadline
from hal.errors import (
    OR_FALL_BACK,
    OR_IN_PARTS,
    OR_WITHOUT_EXPORT,
    ConfigError,
    HalError,
    HalWarning,
    PluginError,
    UnavailableError,
    suggest,
)
from hal.frontend.calls import Call
from hal.frontend.effects import Effect
from hal.frontend.entries import reads_prompts
from hal.frontend.results import ResultSpec
from hal.frontend.saved import SavedModel
from hal.frontend.saved_source import read_source
from hal.frontend.source import Source
from hal.jobs.train.setup import optimizer_for
from hal.jobs.train.source import TrainableSource
from hal.registry.calls import Plugin
from hal.registry.discovery import assert_usable, choose_device, choose_target
from hal.registry.loading import registry
from hal.sizes.buckets import Bucket

if TYPE_CHECKING:
    from hal.graph import Graph


@dataclass
class Selection:
    """Where and how to compile. `problems` holds what is wrong with the config, whatever the model."""

    config: Config
    plugin: Plugin
    options: Options | None = None
    device: Device | None = None
    absence: HalError | None = None
    """Why there is no device. It is raised only once the config is known to be right."""
    problems: list[HalError] = field(default_factory=list)
    warnings: list[HalWarning] = field(default_factory=list)
    preferred_route: str | None = None
    slow_routes: dict[str | None, str] = field(default_factory=dict)
    """Those that have timed out, with the message. They are tried last."""
    doubted: Collection[str] = ()
    """The options that `problems` are about. `options` has the others, so that a check can go on."""
    generates: bool = False
    lasting: dict[Any, Any] = field(default_factory=dict)
    """See `Request`."""

    def checked(self) -> Selection:
        """Raise its problems, if it has any; otherwise return it."""
        if self.problems:
            raise first_of(self.problems)
        return self

    def serving(self, call: Call | None) -> Selection:
        """The selection for this call. The config's sizes apply to forward alone: an entry takes any size."""
        if call is None or call.spec.entry is None:
            return self
        return self.for_generation()

    def for_generation(self) -> Selection:
        """For any call of an entry."""
        config = self.config.model_copy(update={"dynamic": True, "buckets": [], "recompile": True})
        return replace(self, config=config, generates=True)

    @property
    def device_name(self) -> str:
        """Empty if there is no device."""
        return self.device.name if self.device else ""

    @property
    def precision(self) -> torch.dtype | None:
        """The dtype that the core converts the model to, if any."""
        precision = self.config.precision
        mixed = precision in self.plugin.backend.mixed_precisions
        return None if precision is None or mixed else getattr(torch, precision)

    @property
    def follows_threads(self) -> bool:
        """Whether its executables must be told when PyTorch's number of threads changes."""
        return self.plugin.backend.own_threads and self.config.threads is None

    @property
    def timeout(self) -> float:
        """The seconds that a compilation may take."""
        return self.config.timeout or self.plugin.backend.timeout

    def deadline(self) -> Deadline:
        """A limit for one compilation."""
        return Deadline(self.timeout, self.plugin.backend.name)

    @property
    def differentiates(self) -> bool:
        """Whether the core takes the model's gradients."""
        return self.config.gradients or (self.config.training and not self.plugin.backend.training)

    def annotate(self, error: HalError) -> None:
        """Name the backend in the error, and replace any advice that does not work for it or for training."""
        error.backend = error.backend or self.plugin.backend.name
        if self.differentiates and error.help:
            error.help = error.help.replace(OR_WITHOUT_EXPORT, OR_IN_PARTS).replace(OR_FALL_BACK, OR_IN_PARTS)
        elif error.help and not self.plugin.backend.fallback:
            error.help = error.help.replace(f"; {OR_FALL_BACK}", "")

    def refuse_saved(self, model: nn.Module) -> None:
        """Raise if the model is an artifact, and the core would have to take its gradients."""
        if self.differentiates and isinstance(model, SavedModel):
            message = "an artifact holds a graph for inference, which cannot be trained"
            raise ConfigError(message, code="not-supported", help="compile the original model instead")

    def read(
        self,
        model: nn.Module,
        state: Collection[str] = (),
        mutating: bool = False,
        optimizer: Any = None,
        effects: tuple[Effect, ...] = (),
    ) -> Source:
        """The model as it is now. `optimizer` stands for the config's, which may be None for a default one."""
        config = self.config if optimizer is None else self.config.model_copy(update={"optimizer": optimizer})
        if self.differentiates:
            self.refuse_saved(model)
            optimizer = optimizer_for(model, config.optimizer) if config.training else None
            return TrainableSource(model, optimizer, state, mutating, effects)
        return read_source(model, config, state, mutating, effects)

    def request(
        self,
        source: Source,
        call: Call | None = None,
        results: ResultSpec | None = None,
        graph: Any = None,
        expected: Sequence[Tensor] = (),
        bucket: Bucket | None = None,
    ) -> Request:
        """A request over a new shadow of the source, with a call if one is known.

        `graph` spares a capture. A captured graph must have results like the `expected` ones. With a `bucket`, the
        request is for that bucket's program, which serves the call.
        """
        model = source.converted(self.precision)
        request = Request(model, self.config, self.options, self.device, self.timeout, training=source.training)
        request = replace(request, generates=self.generates, lasting=self.lasting)
        if call is None or results is None:
            return request
        module, names = source.flat(model, call, results, self.precision), call.spec.tensor_names()
        likes = expected if source.training is None else ()

        def capture() -> Graph:
            require_graphs('use backend="torch"')  # The import itself fails on an older torch.
            from hal.graph.capture.exporting import capture

            captured = capture(module, call.tensors, names, self.plugin.decompositions(), source.graph(call))
            check_export(captured, results.names, likes, dtypes=self.config.precision is None)
            return captured

        request = replace(
            request,
            inputs=tuple(call.tensors),
            input_names=names,
            result_dtypes=results.dtypes,
            training=source.training and replace(source.training, loss=results.loss),
            shared=source.shared,
            carried=results.carried,
            lends_weights=call.spec.entry is not None or self.config.quantize is not None,
            runs_seldom=reads_prompts(call.spec.entry, call.tensors) and not (bucket and bucket.sizes is None),
            _module=module,
            _graph=LazyGraph(graph or (bucket.graph if bucket else capture)),
        )
        return bucket.request(request) if bucket else request

    def routes(self, request: Request) -> Sequence[str | None]:
        """The routes to try. A backend that has only one has no name for it."""
        routes, forced = self.plugin.routes(request), self.config.route
        if forced is not None and forced not in routes:
            raise ConfigError(
                f"the {self.plugin.backend.name} backend has no route {forced!r} for these options and this device",
                code="invalid-value",
                help=suggest(forced, routes),
            )
        if forced is not None or not routes:
            return [forced]
        return sorted(routes, key=lambda route: (route in self.slow_routes, route != self.preferred_route))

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


def select(config: Config) -> Selection:
    """Find the backend, or raise; then gather every problem with the rest."""
    try:
        plugin = registry().find(config.backend)
    except HalError as error:
        from_source(error, config.source)
        raise
    backend = plugin.backend
    selection = Selection(config, plugin)
    with plugin.translating("config", PluginError):
        try:
            selection.options = backend.options.model_validate(config.options)
        except ValidationError as failure:
            selection.problems += explain(failure, backend.options, f"{backend.name} option")
            rest, selection.doubted = without_mistakes(config.options, failure, backend.options)
            with suppress(ValidationError):
                selection.options = backend.options.model_validate(rest)
    selection.problems += _beyond_abilities(config, backend)
    try:
        if config.target is None:
            selection.device, selection.warnings = choose_device(plugin, config.device)
        else:
            description = choose_target(plugin, config.target).description
            selection.device = Device(config.target, "compile-only", description=description, backend=backend.name)
    except ConfigError as error:
        selection.problems.append(error)
    except HalError as error:
        selection.absence = error
    for problem in selection.problems:
        from_source(problem, config.source).backend = backend.name
    return selection


def _beyond_abilities(config: Config, backend: Backend) -> list[HalError]:
    problems: list[HalError] = []

    def refuse(what: str, help: str) -> None:
        problems.append(ConfigError(f"the {backend.name} backend {what}", code="not-supported", help=help))

    def contradict(problem: str, help: str) -> None:
        problems.append(ConfigError(problem, code="invalid-value", help=help))

    if config.precision is not None and config.precision not in backend.precisions:
        refuse(f"cannot compute in {config.precision}", f"use a precision from: {', '.join(backend.precisions)}")
    trains = "training" if config.training else "gradients" if config.gradients else None
    if config.target is not None and (other := trains or (config.device and "device")):
        contradict(f"target compiles for another machine, and {other} is for this one", f"remove target or {other}")
    if config.quantize is not None and backend.needs_model:
        refuse("takes the model itself, and so cannot have it quantized", "remove quantize")
    elif config.quantize is not None and trains:
        contradict("quantized weights cannot be trained", "remove quantize")
    if config.fallback and not backend.fallback:
        refuse("cannot run part of a model in PyTorch", "remove fallback=True")
    if config.training and config.gradients:
        contradict("training takes whole steps, and gradients leaves them to you", "remove one of the two")
    elif config.gradients and backend.needs_model:
        refuse("takes the model itself, and so gives no gradients", "use training=True, or another backend")
    elif (config.training or config.optimizer is not None) and backend.needs_model and not backend.training:
        refuse("does not support training", "remove training and optimizer, or use another backend")
    elif config.optimizer is not None and not config.training:
        contradict("an optimizer is given, but training is off", "add training=True, or step it yourself")
    elif not (config.sync_weights or config.training):
        contradict("sync_weights is for whole steps, and training is off", "add training=True, or remove sync_weights")
    return problems
