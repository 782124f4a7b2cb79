"""For a backend that trains by itself, each of Lightning's steps is compiled whole, with its loss.

A step's calls on the host, such as `log`, are recorded among its results, and replayed after the step has run.
"""

from __future__ import annotations

import functools
from contextlib import ExitStack, contextmanager
from contextvars import ContextVar
from typing import Any, Callable, Iterator, Mapping, NamedTuple, Sequence

import torch
from lightning.pytorch import Callback, LightningModule, Trainer
from lightning_utilities import apply_to_collection
from torch import Tensor, nn
from torchmetrics import Metric, MetricCollection

from hal._torch.eager import children_of
from hal._torch.patches import patched_attributes
from hal.api.compiling import compile
from hal.api.module import CompiledModel
from hal.compiler.selection import select
from hal.config.schema import Config
from hal.errors import ConfigError, HalError, IncompatibleConfigError
from hal.integrations.lightning.hiding import HIDDEN_INDEX, WAS_USED, trainer_hidden
from hal.report import Report

_TRAINING = "training_step"
_NEED_GRADIENTS = ("backward", "on_after_backward", "on_before_optimizer_step", "configure_gradient_clipping")
_deferred: ContextVar[list[Any]] = ContextVar("deferred")


class _Later(NamedTuple):
    """A reference, by kind and number, to a "tensor" or a "scalar" of the step, a replay's "result" or a "target"."""

    kind: str
    number: int


class _Deferred(nn.Module):
    """Replaces a target, which is `log`, a metric or a list, and records the calls that the step makes of it."""

    def __init__(self, number: int) -> None:
        super().__init__()
        self.training, self.number = False, number
        for method in ("update", "append", "extend"):
            setattr(self, method, functools.partial(_defer, number, method))

    def forward(self, *args: Any, **kwargs: Any) -> _Later:
        return _defer(self.number, "__call__", *args, **kwargs)


def _defer(target: int, method: str, /, *args: Any, **kwargs: Any) -> _Later:
    _deferred.get().append((target, method, args, kwargs))
    return _Later("result", len(_deferred.get()) - 1)


class _Step(nn.Module):
    """A module whose forward is one of a `LightningModule`'s steps."""

    def __init__(self, module: LightningModule, name: str, takes_index: bool) -> None:
        super().__init__()
        self.module, self.training = module, module.training
        self._name, self._takes_index = name, takes_index

    def forward(self, batch: Any, *others: Any) -> dict[str, Any]:
        calls: list[Any] = []
        tensors: list[Tensor] = []

        def later(value: Tensor | _Deferred) -> _Later:
            if isinstance(value, _Deferred):
                return _Later("target", value.number)
            tensors.append(value.detach().clone())  # A copy, so that an input is gathered like any result.
            return _Later("tensor" if value.dim() else "scalar", len(tensors) - 1)

        token = _deferred.set(calls)
        try:
            output = getattr(self.module, self._name)(batch, *[HIDDEN_INDEX] * self._takes_index, *others)
        finally:
            _deferred.reset(token)
        results = {"rest": apply_to_collection((output, calls), (Tensor, _Deferred), later), "tensors": tensors}
        if self._name == _TRAINING:
            results["loss"] = output.get("loss") if isinstance(output, Mapping) else output
        return results


class _Targets:
    """What a step may call on the host: `log` and `log_dict`, metrics, and the lists that are empty at first."""

    def __init__(self, module: LightningModule) -> None:
        lists = {name for name, value in vars(module).items() if type(value) is list and not value}
        self._module, self._metrics = module, list(_metrics_of(module))
        self._attributes = ["log", "log_dict", *sorted(lists - vars(LightningModule()).keys())]
        self._stand_ins = [_Deferred(number) for number in range(len(self._attributes) + len(self._metrics))]

    @contextmanager
    def deferring(self) -> Iterator[None]:
        """Replace each target by a `_Deferred` while the compiled step runs."""
        stand_ins = iter(self._stand_ins)
        with ExitStack() as stack:
            stack.enter_context(patched_attributes(self._module, dict(zip(self._attributes, stand_ins))))
            for (owner, name), stand_in in zip(self._metrics, stand_ins):
                stack.callback(children_of(owner).__setitem__, name, children_of(owner)[name])
                children_of(owner)[name] = stand_in
            yield

    def replay(self, tensors: Sequence[Tensor], output: Any, calls: Sequence[Any]) -> Any:
        """Make the recorded calls. A scalar comes back once for each micro-batch, and is reduced to one value."""
        targets = [getattr(*place) for place in (*((self._module, name) for name in self._attributes), *self._metrics)]
        results: list[Any] = []

        def resolve(later: _Later, reduce: Any = "mean") -> Any:
            value = {"result": results, "target": targets}.get(later.kind, tensors)[later.number]
            if later.kind != "scalar" or not value.dim():
                return value
            return (getattr(torch, reduce.lower()) if isinstance(reduce, str) else reduce)(value.float())

        for target, method, *arguments in calls:
            args, kwargs = apply_to_collection(arguments, _Later, resolve, arguments[1].get("reduce_fx", "mean"))
            results.append(getattr(targets[target], method)(*args, **kwargs))
        return apply_to_collection(output, _Later, resolve)


class WholeSteps:
    """The compiled steps of one `LightningModule`."""

    def __init__(self, module: LightningModule, config: Config) -> None:
        self._module, self._config = module, config
        self._for_training: dict[str, Any] = {}
        self._compiled: dict[str, CompiledModel] = {}
        self.reports: dict[str, Report] = {}
        """The report of each step, by name."""
        self._targets: dict[str, _Targets] = {}

    def step(self, step: Callable[..., Any], args: Sequence[Any], kwargs: Mapping[str, Any]) -> Any:
        """Run the step on the device, and then replay its calls on the host."""
        name = step.__name__
        if name != _TRAINING and _TRAINING in self._compiled:
            self._compiled[_TRAINING].sync()
        if name == _TRAINING and self._module.trainer.accumulate_grad_batches != 1:  # A callback may have set it.
            raise self._refusal("accumulate_grad_batches")
        targets = self._targets[name] = self._targets.get(name) or _Targets(self._module)
        try:
            with targets.deferring(), trainer_hidden(self._module):
                if name not in self._compiled:
                    module = _Step(self._module, name, takes_index=len(args) > 1)
                    fields = self._for_training if name == _TRAINING else {"sync_weights": True}
                    self._compiled[name] = compile(module, self._config, **fields)
                results = self._compiled[name](args[0], *args[2:])
        except HalError as error:
            if not WAS_USED.is_set():
                raise
            message = f"{name} is compiled whole, so it cannot read the trainer or the batch's index"
            help = "do that in a hook, such as on_train_batch_start, and keep what the step needs in a buffer"
            raise IncompatibleConfigError(message, notes=error.notes, help=help, backend=error.backend) from error
        self.reports[name] = self._compiled[name].report
        if name == _TRAINING and self._module.trainer.is_last_batch:  # Callbacks read the weights between epochs.
            self._compiled[name].sync()
        return targets.replay(results["tensors"], *results["rest"])

    def backward(self, backward: Callable[..., Any], args: Sequence[Any], kwargs: Mapping[str, Any]) -> Any:
        """The compiled step has run the backward already."""
        return args[0]

    def close(self) -> None:
        """Write the device's weights and optimizer state back, and release the device."""
        with ExitStack() as stack:
            while self._compiled:
                stack.callback(self._compiled.popitem()[1].close)

    def prepare_training(self, trainer: Trainer) -> None:
        """Refuse what would need the gradients on the host."""
        refusals = {
            "manual optimization": not self._module.automatic_optimization or len(trainer.optimizers) != 1,
            "clipping by value": trainer.gradient_clip_val and trainer.gradient_clip_algorithm == "value",
        }
        options = select(self._config).plugin.backend.options.model_fields
        refusals["gradient_clip_val"] = trainer.gradient_clip_val and "max_grad_norm" not in options
        for what in (what for what, is_asked in refusals.items() if is_asked):
            raise self._refusal(what)
        hooked = [(self._module, LightningModule), *((callback, Callback) for callback in trainer.callbacks)]
        own = [
            f"{type(owner).__name__}.{name}"
            for owner, base in hooked
            for name in _NEED_GRADIENTS
            if getattr(type(owner), name, None) is not getattr(base, name, None)
        ]
        if own:
            message = f"the gradients stay on the device, so a step cannot call {', '.join(own)}"
            help = "remove those hooks; to clip gradients, give the Trainer gradient_clip_val"
            raise ConfigError(message, code="not-supported", help=help)
        clipping = {"max_grad_norm": float(trainer.gradient_clip_val)} if trainer.gradient_clip_val else {}
        self._for_training = {"training": True, "optimizer": trainer.optimizers[0], "options": clipping}

    def _refusal(self, what: str) -> ConfigError:
        message = f"the {self._config.backend} backend takes each step by itself, so {what} cannot apply"
        help = "use one optimizer, and set accumulation in the backend's options"
        return ConfigError(message, code="not-supported", help=help)


def _metrics_of(module: nn.Module) -> Iterator[tuple[nn.Module, str]]:
    for name, child in children_of(module).items():
        if isinstance(child, (Metric, MetricCollection)):
            yield module, name
        elif child is not None:
            yield from _metrics_of(child)
