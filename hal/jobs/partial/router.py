"""`fallback=True`: a call runs as a full graph where hal can make one, and otherwise with graph breaks."""

from __future__ import annotations

import math
import warnings
from typing import Any, Callable, Mapping, Sequence, Union

from torch import nn

from hal.compiler.pipeline import each_size_warning
from hal.compiler.selection import select
from hal.config.schema import Config
from hal.dispatch.dispatcher import Dispatcher
from hal.dispatch.variants import Variants
from hal.errors import HalError, HalWarning, IncompatibleConfigError, InputError
from hal.frontend.examples import example_arguments
from hal.frontend.isolation import is_isolated
from hal.frontend.locking import compile_lock_for
from hal.frontend.saved import SavedModel, read_source
from hal.frontend.source import unreadable
from hal.jobs.auto import AUTO, Chooser, check_auto
from hal.jobs.forward.dispatcher import ForwardDispatcher
from hal.jobs.partial.program import PartialProgram
from hal.jobs.partial.refusals import as_refusal
from hal.jobs.partial.runner import Compiled
from hal.report import pending_report

Whole = Union[Dispatcher, Chooser]
"""What runs a model as full graphs."""


def compile_whole(model: nn.Module, config: Config) -> Whole:
    """The model as a full graph for each signature."""
    if config.backend == AUTO:
        return Chooser(model, config)
    selection = select(config).checked()
    with compile_lock_for(model):
        program = ForwardDispatcher(selection, read_source(model, selection.config.quantize))
        program.change(Variants.start)
    return program


def may_run_in_parts(model: nn.Module, config: Config) -> bool:
    """Whether graph breaks are allowed: only for inference, and where the model's Python code will be at hand."""
    return (
        config.fallback
        and not (config.training or config.gradients or config.target)
        and not isinstance(model, SavedModel)
    )


def check_parts(config: Config, refusal: HalError) -> None:
    """Raise if the config asks for padding or int8, neither of which can be verified across graph breaks."""
    if (config.buckets or config.quantize) and isinstance(refusal, InputError):
        raise refusal
    if config.buckets:
        raise IncompatibleConfigError(
            f"buckets need a model that is compiled whole, and {refusal.message}",
            code="buckets",
            notes=refusal.notes,
            help="remove buckets, and pad the inputs yourself",
        ) from refusal
    if config.quantize:
        message = f"quantize needs a model that is compiled whole, and {refusal.message}"
        raise IncompatibleConfigError(
            message, code="quantization", notes=refusal.notes, help="remove quantize"
        ) from refusal


class Fallback:
    """Sends each call to the full graph, or else to the `PartialProgram`. `current` is the program that ran last."""

    def __init__(
        self, model: nn.Module, config: Config, wrap: Callable[[Whole], Compiled], whole: Whole | None = None
    ) -> None:
        self.model = model
        self._config = bare = config.model_copy(update={"inputs": None})
        for_parts = bare.model_copy(update={"recompile": True, "dynamic": False})
        if config.backend == AUTO:  # With no time limit in the config, each part has its own backend's.
            check_auto(bare)
            report, timeout = pending_report(AUTO), config.timeout or math.inf
        else:
            selection = select(bare).checked()
            report, timeout = pending_report(selection.plugin.backend.name, selection.device_name), selection.timeout
        self._partial = PartialProgram(
            model, bare, report, lambda graph: wrap(compile_whole(graph, for_parts)), timeout
        )
        self._full = whole
        self.current: Whole | PartialProgram = self._partial
        try:
            self.current = self._start_full(config)
        except Exception as error:
            refusal = self._refusal(error)
            compile_whole(nn.Identity(), bare).close()  # The refusal may have come before the device was looked for.
            if config.inputs is not None:
                self._partial.prepare(*example_arguments(config.inputs, model, 1), refusal)

    def call(self, args: Sequence[Any], kwargs: Mapping[str, Any]) -> Any:
        """Try the full graph first. A refused call has changed nothing, so it can start over with graph breaks."""
        if self.current is self._partial and is_isolated():  # hal is compiling a model that contains this one.
            return self._partial.call_in_pytorch(args, kwargs)
        plan = self._partial.find(args, kwargs)
        if plan is None:
            try:
                whole = self._full or self._start_full(self._config)
                result = whole.call(args, kwargs)
            except Exception as error:
                if isinstance(error, HalError) and error.code == "no-gradient":
                    self.current = self._partial
                    return self._partial.call_with_gradients(args, kwargs)
                plan = self._partial.prepare(args, kwargs, self._refusal(error))
            else:
                self.current = whole
                return result
        self.current = self._partial
        return self._partial.call(args, kwargs, plan)

    def whole(self) -> Whole:
        """The full-graph program, for generation, whose steps cannot have graph breaks."""
        self.current = whole = self._full or self._start_full(self._config)
        return whole

    def report_uncompiled(self, reason: str, warning: HalWarning) -> None:
        """Report that the caller is about to run the model in PyTorch."""
        self._partial.report_uncompiled({}, reason, warning)
        self.current = self._partial

    def update(self, **how: bool) -> None:
        """Tell both programs of a change to the model."""
        if self._full is not None:
            self._full.update(**how)
        self._partial.update(**how)

    def close(self) -> None:
        """Close both programs."""
        self._partial.close()
        if self._full is not None:
            self._full.close()

    def _start_full(self, config: Config) -> Whole:
        with compile_lock_for(self.model):
            self._partial.check_open()
            if refusal := unreadable(self.model):
                raise refusal
            self._full = self._full or compile_whole(self.model, config)
            return self._full

    def _refusal(self, error: Exception) -> HalError:
        """The error as a reason to allow graph breaks. Raises the error if it is no such reason."""
        refusal = as_refusal(error)
        if refusal is None:
            raise error
        check_parts(self._config, refusal)
        if self._config.dynamic:
            warnings.warn(each_size_warning("the model runs in parts"), stacklevel=2)
        return refusal
