"""What each command does, as calls of `hal.api`."""

from __future__ import annotations

import ast
import contextlib
import json
import logging
import re
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Sequence

import torch
from torch import Tensor, nn

from hal.api.checking import CheckReport, check
from hal.api.compiling import compile, load, source_model
from hal.api.configuring import config_fields, read_config, resolve_config, salvage_config
from hal.api.module import CompiledModel, unknown_stage
from hal.api.profiling import profile_model
from hal.bench.benchmark import Measurement, benchmark, usable_backends
from hal.bench.profiling import Profile
from hal.cli.inputs import read_inputs, with_texts
from hal.cli.models import Loaded, load_model
from hal.cli.outputs import as_safetensors, check_output, named_tensors, write_output
from hal.compiler.selection import select
from hal.config.schema import Config
from hal.errors import ConfigError, HalError, InputError, ModelLoadError, eager_errors
from hal.frontend.calls import Binder
from hal.frontend.context import Context
from hal.frontend.examples import Defaults, example_arguments
from hal.frontend.isolation import isolated
from hal.frontend.saved import SavedModel
from hal.integrations.transformers.engine import prepare_generation
from hal.integrations.transformers.generating import generates
from hal.integrations.transformers.inputs import with_labels
from hal.jobs.auto import AUTO
from hal.registry.discovery import choose_target
from hal.report import Report
from hal.stages import stage
from hal.store.folder import check_destination, is_artifact
from hal.threads import on_threads

log = logging.getLogger("hal")


@dataclass
class Job:
    """A command's work on one model. Mistakes in the flags are found before the model is loaded."""

    model: str
    config_file: str | None
    inputs: Sequence[str] | None
    settings: Sequence[str] | None
    trust: bool
    fields: dict[str, Any]

    def compile(
        self, emit: str | None, output: Path | None, up_to: Sequence[str] = (), generate: bool = False
    ) -> tuple[Report, str | None]:
        """Returns the report, and the IR if it is to be printed. With `generate`, forward needs no inputs."""
        config, largest = _checked(self._config(), emit), dict(map(_shape, up_to))
        if largest and not (config.dynamic or config.buckets):
            raise ConfigError("--up-to is for sizes that vary", code="usage", help="add --dynamic")
        if output is not None:
            (check_destination if emit is None else check_output)(output)
        loaded = self._load(config, generate)
        with compile(loaded.model, config, inputs=loaded.inputs) as compiled:
            if generate:
                prepare_generation(compiled, loaded.processor)
            else:
                self._require(loaded.inputs)
            report, ir = compiled.report, None if emit is None else compiled.ir(emit)
            if output is not None and ir is None:
                _compile_others(compiled, loaded)
            if largest:
                compiled.precompile(largest)
            report.compilations = compiled.report.compilations
            if output is None:
                return report, ir
            if ir is None:
                compiled.save(output, loaded.processor)
            else:
                write_output(output, ir.encode())
        return report, None

    def generator(self) -> tuple[CompiledModel, Any]:
        """A compiled model or a loaded artifact to generate with; and its tokenizer or processor, if it has one."""
        config, path = self._config(), Path(self.model).expanduser()
        if not is_artifact(path) and path.suffix.lower() != ".hal":
            loaded = self._load(_checked(config), generate=True)
            return compile(loaded.model, config, inputs=None), loaded.processor
        fields = {name: value for name, value in config_fields(config).items() if name not in ("inputs", "source")}
        compiled = load(path, self.trust, **fields)
        return compiled, getattr(compiled, "processor", None)

    def check(self) -> CheckReport:
        """Report every problem: in the flags, in the config, in loading the model, and in the model itself."""
        try:
            config, mistakes = salvage_config(self.config_file, self._overrides())
            selection = None if config is None or config.backend == AUTO else select(config)
        except HalError as error:
            return CheckReport(problems=[error])
        if config is None:
            return CheckReport(problems=mistakes)
        try:
            model, inputs, *_ = self._load(config)
            report = check(model, config, inputs=inputs)
        except HalError as error:
            known = selection.problems if selection else []
            report = CheckReport(selection.plugin.backend.name if selection else AUTO, problems=[*known, error])
        report.problems[:0] = mistakes
        return report

    def bench(self, backends: Sequence[str], rounds: int) -> list[Measurement]:
        """Time eager and the backends that the flags or the config name, or else all usable backends."""
        config = self._config()
        if config.training or config.gradients:
            raise ConfigError(
                "hal bench times inference only", code="not-supported", help="remove training and gradients"
            )
        named = backends or [config.backend] * ("backend" in config.model_fields_set)
        if config.options and len(named) != 1:
            raise ConfigError("options belong to one backend", code="usage", help="name exactly one with --backend")
        configs = [resolve_config(config, {"backend": name}) for name in dict.fromkeys(named or usable_backends())]
        configs = list(map(_checked, configs)) if named else configs
        model, inputs, *_ = self._load(config)
        self._require(inputs)
        return on_threads(config.threads, benchmark, source_model(model, config), configs, inputs, rounds)

    def profile(self, rounds: int) -> Profile:
        """Time a call by module, compiled and in eager."""
        config = _checked(self._config())
        if config.training or config.gradients or config.target:
            message = "hal profile times inference on this machine"
            raise ConfigError(message, code="not-supported", help="remove training, gradients and target")
        model, inputs, *_ = self._load(config)
        self._require(inputs)
        return on_threads(config.threads, profile_model, model, config, inputs, rounds)

    def _config(self) -> Config:
        return resolve_config(self.config_file, self._overrides())

    def _overrides(self) -> dict[str, Any]:
        overrides = dict(self.fields)
        if "optimizer" in overrides:
            overrides["optimizer"] = _optimizer(overrides["optimizer"])
        options = parse_settings(self.settings or [])
        return {**overrides, **({"options": options} if options else {})}

    def _load(self, config: Config, generate: bool = False) -> Loaded:
        """Load the model. Its inputs come from the flags, or else from the config, or else with the model."""
        given = read_inputs(self.inputs or [])
        loaded = load_model(self.model, self.trust, generate, _generation_dtype(config) if generate else None)
        if generate and not generates(loaded.model):
            message = f"{self.model} is a {type(loaded.model).__name__}, which does not generate"
            raise ModelLoadError(message, help="name a model that has transformers' generate()", stage="load")
        if any(given):
            inputs = _as_inputs(loaded.model, *given)
        elif config.inputs is not None or loaded.inputs is None:
            inputs = config.inputs
        elif config.training:
            with isolated(), stage("inputs"), eager_errors():
                inputs = Defaults(with_labels(loaded.model, loaded.inputs))
        else:
            return loaded._replace(inputs=Defaults(loaded.inputs))
        if config.training and not any(module.training for module in loaded.model.modules()):
            with contextlib.suppress(NotImplementedError):  # An exported program has its mode built in.
                loaded.model.train()
        return loaded._replace(inputs=inputs, other_inputs=())

    def _require(self, inputs: Any) -> None:
        if inputs is None:
            raise InputError(
                f"{self.model} brings no example inputs",
                help="add one for each argument, such as --input 'float32[1,3,224,224]'",
                stage="inputs",
            )


def run_artifact(
    path: Path, texts: Sequence[str], inputs: Sequence[str], fields: dict[str, Any], trust: bool, output: Path | None
) -> dict[str, Tensor]:
    """The results of one call, by name."""
    positional, named = read_inputs(inputs)
    if output is not None:
        check_output(output)
    with load(path, trust, **fields) as compiled:
        model = compiled.original
        named = with_texts(model, texts, named) if texts else named
        args, kwargs = example_arguments(_as_inputs(model, positional, named), model, 1)
        context = model.artifact.context() if isinstance(model, SavedModel) else Context()
        with context.applied(with_dtype=True):
            results = named_tensors(compiled(*args, **kwargs))
    if output is not None:
        write_output(output, as_safetensors(results))
    return results


def _generation_dtype(config: Config) -> torch.dtype | None:
    """The dtype to load in: float32 for a CPU, which is slow at the 16 bits that most checkpoints have."""
    selection = None if config.backend == AUTO else select(config)
    device = selection.device.name if selection and selection.device else "cpu"
    is_cpu = (choose_target(selection.plugin, config.target).device if selection and config.target else device) == "cpu"
    return torch.float32 if config.precision == "float32" or (config.precision is None and is_cpu) else None


def _compile_others(compiled: CompiledModel, loaded: Loaded) -> None:
    """Compile the model's other usual inputs too, so that its artifact takes them."""
    for inputs in loaded.other_inputs:
        try:
            args, kwargs = example_arguments(inputs, loaded.model, 1)
            compiled(*args, **kwargs)
        except HalError as error:
            log.info("the artifact will not take %s: %s", ", ".join(inputs), error.message)


def _shape(text: str) -> tuple[str, list[int]]:
    match = re.fullmatch(r"\s*([^=]+?)\s*=\s*\[?([0-9]{1,9}(\s*[,x]\s*[0-9]{1,9})*)\]?\s*", text)
    if match is None:
        help = "write, say, --up-to input_ids=32,256"
        raise ConfigError(f"--up-to {text!r:.100} is not NAME=SHAPE", code="usage", help=help)
    return match[1], list(map(int, re.findall("[0-9]+", match[2])))


def _checked(config: Config, emit: str | None = None) -> Config:
    if read_config(config).backend == AUTO:
        return config
    backend = select(config).plugin.backend
    if emit is not None and emit.lower() not in backend.ir_stages:
        raise unknown_stage(emit, backend.name, backend.ir_stages)
    return config


def _as_inputs(model: nn.Module, positional: list[Any], named: dict[str, Any]) -> Any:
    if not (positional and named):
        return named or tuple(positional)
    names = Binder(model).names(len(positional))
    for name in named.keys() & set(names):
        raise InputError(f"{name} is given twice, by position and by name", help="name every --input")
    return {**dict(zip(names, positional)), **named}


def parse_settings(settings: Sequence[str]) -> dict[str, Any]:
    """The values of --set as options."""
    return dict(map(_setting, settings))


def _optimizer(text: str) -> dict[str, Any]:
    """Such as "adamw,lr=1e-4,betas=[0.9,0.98]"."""
    name, *settings = re.split(r",(?=\s*\w+\s*=)", text)
    return {**parse_settings(settings), "name": name}


def _setting(text: str) -> tuple[str, Any]:
    """A value is JSON or a Python literal if it reads as one, and otherwise a string."""
    key, equals, value = text.partition("=")
    if not equals or not key.strip():
        raise ConfigError(f"--set {text!r} is not KEY=VALUE", code="usage", help="write, say, --set runtime=iree")
    for parse in (json.loads, ast.literal_eval):
        with contextlib.suppress(ValueError, SyntaxError, TypeError, RecursionError, MemoryError):
            return key.strip(), parse(value.strip())
    return key.strip(), value.strip()
