"""`gradients=True` and `training=True`: sending each call to the dispatcher for the modes that the model is in."""

from __future__ import annotations

from typing import Any, Callable, Collection, Hashable, Mapping, Sequence, TypeVar

import torch
from torch import nn
from torch.optim import Optimizer

from hal._torch.autograd import has_backward_hooks, is_inside_ddp
from hal._torch.eager import parameters_of
from hal.compiler.selection import Selection, select
from hal.config.abilities import core_takes_gradients
from hal.config.schema import Config
from hal.dispatch.dispatcher import Dispatcher
from hal.dispatch.variants import Variants
from hal.errors import IncompatibleConfigError, closed_error
from hal.frontend.locking import compile_lock_for
from hal.frontend.saved import read_source
from hal.jobs.forward.dispatcher import ForwardDispatcher
from hal.jobs.train.by_backend.dispatcher import BackendDispatcher, BackendResident
from hal.jobs.train.by_backend.source import BackendSource
from hal.jobs.train.optimizers import obstacle, rule_of, structure_of
from hal.jobs.train.setup import optimizer_for, refuse_artifact
from hal.jobs.train.source import TrainableSource
from hal.runtime import forks

T = TypeVar("T")

_MAX_DISPATCHERS = 8
_FORWARD_ONLY = {"training": False, "gradients": True, "optimizer": None, "sync_weights": True, "inputs": None}
_INFERENCE = {"training": False, "gradients": False, "optimizer": None, "sync_weights": True, "inputs": None}


def new_dispatcher(
    selection: Selection,
    model: nn.Module,
    resident: Any = None,
    has_gradients: bool = True,
    state: Collection[str] = (),
    mutating: bool = False,
) -> Dispatcher:
    """It has compiled nothing yet. A training step gets a new `Resident`, unless it is to share one.

    `state` and `mutating` are what an artifact knows of the model; see `Source`.
    """
    config = selection.config
    if not (config.training or config.gradients):
        return ForwardDispatcher(selection, read_source(model, config.quantize, state, mutating))
    refuse_artifact(model)
    optimizer = None
    if config.training:
        optimizer = resident.optimizer if resident else optimizer_for(model, config.optimizer)
    if not core_takes_gradients(config, selection.plugin.backend):
        source = BackendSource(model, optimizer, state, mutating)
        return BackendDispatcher(
            selection, source, resident or BackendResident(model, source.training.optimizer, config.sync_weights)
        )
    trainable = TrainableSource(model, optimizer)  # It refuses a torch on which the next imports would fail.
    from hal.jobs.train.device_state import BufferResident
    from hal.jobs.train.dispatcher import TrainingDispatcher

    resident = optimizer and (resident or BufferResident(model, optimizer, config.sync_weights))
    return TrainingDispatcher(selection, trainable, resident, has_gradients)


class Trainable:
    """Holds a dispatcher for each set of modes. `current` ran last, and `own` was loaded from an artifact."""

    def __init__(self, model: nn.Module, config: Config, own: Dispatcher | None = None) -> None:
        self.model, self.config = model, config
        selection = select(config).checked()
        self.by_backend = not core_takes_gradients(config, selection.plugin.backend)
        self._lasting = (own.selection if own else selection).lasting
        self._resident: Any = None
        self._flipped: list[nn.Module] | None = None
        self._was_in_train_mode = _has_module_in_train_mode(model)
        self._inference: Dispatcher | None = None
        self._closed = False
        self.current = own if isinstance(own, BackendDispatcher) else self._start(selection)
        self._resident = getattr(self.current, "resident", None)
        self._dispatchers = {self._mode_key(True): self.current}

    @property
    def training(self) -> bool:
        """The compiled model's mode."""
        return self.flipped is None if self.config.training else self.model.training

    @property
    def flipped(self) -> list[nn.Module] | None:
        """While a step evaluates, the modules that it has put in eval mode: none, after the model's own `eval()`.

        A model that has only ever been in eval mode, as `from_pretrained` gives it, trains in that mode.
        """
        if _has_module_in_train_mode(self.model):
            self._was_in_train_mode, self._flipped = True, None
        elif self._was_in_train_mode and self._flipped is None:
            self._flipped = []
        return self._flipped

    @flipped.setter
    def flipped(self, modules: list[nn.Module] | None) -> None:
        self._flipped = modules

    def train(self, mode: bool) -> None:
        """Set the mode. After `eval()`, a step restores each module's own, so that a frozen batch norm stays so."""
        if not self.config.training:
            self.model.train(mode)
        elif mode:
            self._flip_back(wakes=True)
        elif self.training:
            self.sync_weights()
            self._flipped = [module for module in self.model.modules() if module.training]
            for module in self._flipped:
                module.training = False

    def call(self, args: Sequence[Any], kwargs: Mapping[str, Any]) -> Any:
        """Take a step, or run a forward with or without gradients, as the modes say."""
        has_gradients = torch.is_grad_enabled() and not torch.is_inference_mode_enabled()
        if self._runs_inference(has_gradients):
            dispatcher = self.inference()
        else:
            if self.config.training and has_gradients:
                _refuse_inside_ddp()
            elif self.config.training:
                self.sync_weights()
            dispatcher = self._for_training(has_gradients)
        self.current = dispatcher
        return dispatcher.call(args, kwargs)

    def inference(self) -> Dispatcher:
        """The dispatcher for the model as after `eval()`."""
        self.sync_weights()
        if self._inference is None:
            with compile_lock_for(self.model):
                config = self.config.model_copy(update=_INFERENCE)
                self._inference = self._inference or self._start(select(config).checked())
        return self._inference

    def saved(self, bundle: Callable[[Variants], T]) -> T:
        """Bundle the program for inference, for the last inputs; or the step, if the backend trains by itself."""
        if self.by_backend:
            was_training = self.training
            self._flip_back(wakes=self._was_in_train_mode)
            try:
                return self._for_training().change(bundle)
            finally:
                if not was_training:
                    self.train(False)
        dispatcher = self.inference()
        trained = [each.variants.table.variants for each in self._dispatchers.values()]
        examples = [variant.call for variants in trained for variant in variants.values()]
        if examples and not (dispatcher.variants.table.variants or dispatcher.variants.table.outdated):
            dispatcher.prepare(*examples[-1].arguments())
        return dispatcher.change(bundle)

    def update(self, **how: bool) -> None:
        """Tell the dispatchers of a change to the model. Those for other modes see it when they are next used."""
        with compile_lock_for(self.model):
            if how.get("recapture") and not self.by_backend:
                for dispatcher in self._dispatchers.values():
                    dispatcher.change(Variants.drop)
            elif self.by_backend and self.training:
                self._for_training().update(**how)
            if self._inference is not None:
                self._inference.update(**how)

    def sync_weights(self) -> None:
        """Write the weights that are on the device into the model's parameters."""
        if self._resident is not None:
            self._resident.sync_weights()

    def portable(self) -> tuple[nn.Module, dict[str, Any]]:
        """The model and the config's fields, from which a copy compiles again."""
        if self._resident is not None:
            self._resident.sync()
        fields = {name: getattr(self.config, name) for name in self.config.model_fields_set}
        return self.model, {**fields, "inputs": None, "optimizer": self.optimizer}

    def close(self) -> None:
        """The model and the optimizer get back what is on the device."""
        self._closed = True
        try:
            if self._resident is not None and not forks.would_hang(self.current.selection.plugin.backend):
                self._resident.sync()
        finally:
            for dispatcher in filter(None, [*self._dispatchers.values(), self._inference]):
                dispatcher.close()

    @property
    def optimizer(self) -> Optimizer | None:
        """The optimizer that steps use."""
        return self._resident.optimizer if self._resident else None

    def _flip_back(self, wakes: bool) -> None:
        """Undo `train(False)`. If it `wakes`, a model that is then wholly in eval mode goes to train mode."""
        for module in self.flipped or ():
            module.training = True
        if wakes and not _has_module_in_train_mode(self.model):
            self.model.train()
        self._flipped = None
        self._was_in_train_mode = _has_module_in_train_mode(self.model)

    def _runs_inference(self, has_gradients: bool) -> bool:
        """Whether to run the model as after `eval()`. A backend that trains by itself has no other way to evaluate."""
        if self.config.training and not self.training:
            return True
        return not has_gradients and (self.by_backend or not _has_module_in_train_mode(self.model))

    def _for_training(self, has_gradients: bool = True) -> Dispatcher:
        dispatcher = self._dispatchers.get(key := self._mode_key(has_gradients))
        if dispatcher is None:
            with compile_lock_for(self.model):
                fields = {"inputs": None, "optimizer": self.optimizer} if has_gradients else _FORWARD_ONLY
                config = self.config.model_copy(update=fields)
                if self.by_backend and key not in self._dispatchers:  # The next program may need the device.
                    self._resident.sync()
                    while self._dispatchers:
                        self._dispatchers.popitem()[1].close()
                dispatcher = self._dispatchers.get(key) or self._start(select(config).checked(), has_gradients)
                self._dispatchers = dict([*self._dispatchers.items(), (key, dispatcher)][-_MAX_DISPATCHERS:])
        return dispatcher

    def _mode_key(self, has_gradients: bool) -> Hashable:
        """The key of a dispatcher: the settings that loops switch back and forth, for which guards would recompile."""
        if self.by_backend:
            return structure_of(self._resident.optimizer)
        key: list[Hashable] = [has_gradients]
        for module in self.model.modules():
            key += module.training, has_backward_hooks(module)
            key += (each.requires_grad for each in parameters_of(module).values() if each is not None)
        if self._resident is not None and has_gradients:
            key.append(why := obstacle(optimizer := self._resident.optimizer))
            for group in () if why else optimizer.param_groups:
                key += [rule_of(optimizer, group), *map(id, group["params"])]
        return tuple(key)

    def _start(self, selection: Selection, has_gradients: bool = True) -> Dispatcher:
        if self._closed:
            raise closed_error()
        selection.lasting = self._lasting
        dispatcher = new_dispatcher(selection, self.model, self._resident, has_gradients)
        dispatcher.change(Variants.start)
        return dispatcher


def _has_module_in_train_mode(model: nn.Module) -> bool:
    return any(module.training for module in model.modules())


def _refuse_inside_ddp() -> None:
    if is_inside_ddp():
        raise IncompatibleConfigError(
            "a step updates the weights itself, so DistributedDataParallel has no gradients to exchange",
            help="compile with gradients=True instead, and step the optimizer yourself",
            stage="run",
        )
