"""Which dispatcher a config asks for."""

from __future__ import annotations

from typing import Any, Collection

from torch import nn

from hal.compiler.selection import Selection
from hal.config.abilities import core_takes_gradients
from hal.dispatch.dispatcher import Dispatcher
from hal.frontend.saved_source import read_source
from hal.jobs.forward.dispatcher import ForwardDispatcher
from hal.jobs.train.by_backend.dispatcher import BackendDispatcher, BackendResident
from hal.jobs.train.by_backend.source import BackendSource
from hal.jobs.train.setup import optimizer_for, refuse_artifact
from hal.jobs.train.source import TrainableSource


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
