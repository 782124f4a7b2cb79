"""Small programs of hal's own, which work on a step's buffers where they lie."""

from __future__ import annotations

import logging
from dataclasses import replace
from typing import Any, Callable, Hashable, Mapping

from torch import nn

from hal.dispatch.dispatcher import Dispatcher
from hal.errors import HalError
from hal.frontend.source import Source
from hal.jobs.forward.dispatcher import ForwardDispatcher
from hal.runtime.variant import Variant

log = logging.getLogger("hal")


def helper_for(
    dispatcher: Dispatcher, step: Variant, key: Hashable, example: Callable[[], Mapping[str, Any]]
) -> Variant | None:
    """The program for the example's call, which `key` stands for. None if it could not take the step's buffers."""
    key = key, step.report.route
    if key not in dispatcher.helpers and step.shares_buffers_with(step):
        plain = {"route": step.report.route, "precision": None, "quantize": None, "inputs": None}
        selection = replace(dispatcher.selection, config=dispatcher.selection.config.model_copy(update=plain))
        try:
            dispatcher.helpers[key] = ForwardDispatcher(selection, Source(nn.Module().eval())).variant(key, example)
        except HalError as error:  # An artifact may run where nothing can be compiled.
            log.info("the host does the work of %s: %s", key, error.message)
            dispatcher.helpers[key] = None
    helper = dispatcher.helpers.get(key)
    return helper if helper and helper.shares_buffers_with(step) else None
