"""`fallback=True`: a model is compiled whole where that can be done, and otherwise in parts."""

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
from hal.errors import HalError, IncompatibleConfigError, InputError
from hal.frontend.examples import example_arguments
from hal.frontend.isolation import is_isolated
from hal.frontend.locking import compile_lock
from hal.frontend.saved import SavedModel
from hal.frontend.source import unreadable
from hal.jobs.auto import AUTO, Chooser, check_auto
from hal.jobs.dispatchers import new_dispatcher
from hal.jobs.partial.program import PartialProgram
from hal.jobs.partial.refusals import as_refusal
from hal.report import Report, pending_report

Whole = Union[Dispatcher, Chooser]


def compile_whole(model: nn.Module, config: Config) -> Whole:
    """The model as one graph for each signature."""
    if config.backend == AUTO:
        return Chooser(model, config)
    selection = select(config).checked()
    program = new_dispatcher(selection, model)
    program.change(Variants.start)
    return program


def may_run_in_parts(model: nn.Module, config: Config) -> bool:
    """Parts need the model's Python code, which no artifact for a target holds; and they are for inference."""
    return (
        config.fallback
        and not (config.training or config.gradients or config.target)
        and not isinstance(model, SavedModel)
    )


def check_parts(config: Config, refusal: HalError) -> None:
    """Raise if the config asks for padding or int8, neither of which can be checked on a model in parts."""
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
    """Sends each call to the whole program, or else to the one in parts. `current` is the one that ran last."""

    def __init__(
        self, model: nn.Module, config: Config, wrap: Callable[[Whole], Any], whole: Whole | None = None
    ) -> None:
        self.model = model
        self._config = bare = config.model_copy(update={"inputs": None})
        for_parts = bare.model_copy(update={"recompile": True, "dynamic": False})
        self._parts = PartialProgram(
            model, bare, _first_report(bare), lambda graph: wrap(compile_whole(graph, for_parts)), _timeout(bare)
        )
        self._whole = whole
        self.current: Whole | PartialProgram = self._parts
        try:
            self.current = self._start_whole(config)
        except Exception as error:
            refusal = self._refusal(error)
            compile_whole(nn.Identity(), bare).close()  # The refusal may have come before the device was looked for.
            if config.inputs is not None:
                self._parts.prepare(*example_arguments(config.inputs, model, 1), refusal)

    def call(self, args: Sequence[Any], kwargs: Mapping[str, Any]) -> Any:
        """Try the whole program first. A call that it refuses has changed nothing, so it can then run in parts."""
        if self.current is self._parts and is_isolated():  # hal is studying a model that holds this one.
            return self._parts.call_in_pytorch(args, kwargs)
        plan = self._parts.find(args, kwargs)
        if plan is None:
            try:
                whole = self._whole or self._start_whole(self._config)
                result = whole.call(args, kwargs)
            except Exception as error:
                if isinstance(error, HalError) and error.code == "no-gradient":
                    self.current = self._parts
                    return self._parts.call_with_gradients(args, kwargs)
                plan = self._parts.prepare(args, kwargs, self._refusal(error))
            else:
                self.current = whole
                return result
        self.current = self._parts
        return self._parts.call(args, kwargs, plan)

    def whole(self) -> Whole:
        """The whole program, for generation, whose steps cannot run in parts."""
        self.current = whole = self._whole or self._start_whole(self._config)
        return whole

    def update(self, **how: bool) -> None:
        """Tell both programs of a change to the model."""
        if self._whole is not None:
            self._whole.update(**how)
        self._parts.update(**how)

    def close(self) -> None:
        """Close both programs."""
        self._parts.close()
        if self._whole is not None:
            self._whole.close()

    def _start_whole(self, config: Config) -> Whole:
        with compile_lock():
            self._parts.check_open()
            if refusal := unreadable(self.model):
                raise refusal
            self._whole = self._whole or compile_whole(self.model, config)
            return self._whole

    def _refusal(self, error: Exception) -> HalError:
        """The error as a reason to run in parts; or raise it, if it is none."""
        refusal = as_refusal(error)
        if refusal is None:
            raise error
        check_parts(self._config, refusal)
        if self._config.dynamic:
            warnings.warn(each_size_warning("the model runs in parts"), stacklevel=2)
        return refusal


def _first_report(config: Config) -> Report:
    """The report before any call. Raises for a mistake in the config."""
    if config.backend == AUTO:
        check_auto(config)
        return pending_report(AUTO)
    selection = select(config).checked()
    return pending_report(selection.plugin.backend.name, selection.device_name)


def _timeout(config: Config) -> float:
    """With "auto" and no limit in the config, each part has its backend's own."""
    return (config.timeout or math.inf) if config.backend == AUTO else select(config).timeout
