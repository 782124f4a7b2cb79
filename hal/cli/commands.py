"""The commands that run models, as calls of `hal.api`. Mistakes in the flags are found before a model is loaded."""

from __future__ import annotations

import ast
import contextlib
import json
import logging
import re
import time
from argparse import Namespace
from dataclasses import asdict
from pathlib import Path
from typing import Any, Sequence

import torch
from rich.filesize import decimal
from torch import nn

import hal
from hal.api.compiling import source_model
from hal.api.configuring import config_fields, resolve_config, salvage_config
from hal.api.module import unknown_stage
from hal.api.profiling import profile_model
from hal.cli import views
from hal.cli.benchmark import benchmark, usable_backends
from hal.cli.files import as_safetensors, check_output, named_tensors, read_inputs, with_texts, write_output
from hal.cli.models import Loaded, load_model
from hal.cli.terminal import Terminal
from hal.compiler.selection import select
from hal.config.schema import Config
from hal.errors import ConfigError, HalError, InputError, ModelLoadError, eager_errors
from hal.frontend.calls import Binder
from hal.frontend.context import Context
from hal.frontend.examples import Defaults, example_arguments
from hal.frontend.isolation import isolated
from hal.frontend.saved import SavedModel
from hal.host import usable_cpus
from hal.integrations.transformers.compiled import prepare_generation
from hal.integrations.transformers.inputs import with_labels
from hal.integrations.transformers.processors import prompt_inputs, text_streamer, tokenizer_of
from hal.integrations.transformers.wrappers import generates
from hal.jobs.auto import AUTO
from hal.registry.discovery import choose_target
from hal.stages import stage
from hal.store.folder import check_destination, is_artifact
from hal.threads import on_threads

log = logging.getLogger("hal")


def compile(terminal: Terminal, flags: Namespace) -> None:
    """With --generate, forward needs no inputs. IR that is printed has stdout to itself."""
    config, output = _checked(_config(flags, flags.debug), flags.emit), flags.output
    largest = dict(map(_shape, flags.up_to or []))
    if largest and not (config.dynamic or config.buckets):
        raise ConfigError("--up-to is for sizes that vary", code="usage", help="add --dynamic")
    if output is not None:
        (check_destination if flags.emit is None else check_output)(output)
    loaded = _load(flags, config, flags.generate)
    with hal.compile(loaded.model, config, inputs=loaded.inputs) as compiled:
        if flags.generate:
            prepare_generation(compiled, loaded.processor)
        else:
            _require_inputs(flags, loaded)
        report, ir = compiled.report, None if flags.emit is None else compiled.ir(flags.emit)
        if output is not None and ir is None:
            _compile_others(compiled, loaded)
        if largest:
            compiled.precompile(largest)
        report.compilations = compiled.report.compilations
        if output is not None:
            if ir is None:
                compiled.save(output, loaded.processor)
            else:
                write_output(output, ir.encode())
            size = sum(file.stat().st_size for file in (output.iterdir() if output.is_dir() else [output]))
            terminal.say(f"wrote {output} ({decimal(size)})")
    if ir is None or output is not None:
        terminal.show(report.to_dict(), str(report))
    elif flags.json:
        terminal.show({**report.to_dict(), "ir": ir})
    else:
        terminal.say(str(report))
        terminal.results = [ir]


def check(terminal: Terminal, flags: Namespace) -> None:
    report = _check_report(flags)
    warned = [terminal.wrapped(str(warning)) for warning in report.warnings]
    lines = [*map(views.facts, report.tables), *map(str, report.problems), *warned, report.summary()]
    terminal.show(report.to_dict(), *lines, error=report.problems[0] if report.problems else None)


def _check_report(flags: Namespace) -> hal.CheckReport:
    """Every problem: in the flags, in the config, in loading the model, and in the model itself."""
    try:
        config, mistakes = salvage_config(flags.config, _overrides(flags))
        selection = None if config is None or config.backend == AUTO else select(config)
    except HalError as error:
        return hal.CheckReport(problems=[error])
    if config is None:
        return hal.CheckReport(problems=mistakes)
    try:
        loaded = _load(flags, config)
        report = hal.check(loaded.model, config, inputs=loaded.inputs)
    except HalError as error:
        known = selection.problems if selection else []
        report = hal.CheckReport(selection.plugin.backend.name if selection else AUTO, problems=[*known, error])
    report.problems[:0] = mistakes
    return report


def run(terminal: Terminal, flags: Namespace) -> None:
    positional, named = read_inputs(flags.inputs or [])
    if flags.output is not None:
        check_output(flags.output)
    with hal.load(flags.artifact, flags.trust, **flags.fields) as compiled:
        model = compiled.original
        named = with_texts(model, flags.texts, named) if flags.texts else named
        args, kwargs = example_arguments(_as_inputs(model, positional, named), model, 1)
        context = model.artifact.context() if isinstance(model, SavedModel) else Context()
        with context.applied(with_dtype=True):
            results = named_tensors(compiled(*args, **kwargs))
    if flags.output is not None:
        write_output(flags.output, as_safetensors(results))
    previews = {name: views.preview(tensor) for name, tensor in results.items()}
    terminal.show({"outputs": previews}, views.tensors(previews))


def generate(terminal: Terminal, flags: Namespace) -> None:
    config, path = _config(flags, flags.debug), Path(flags.model).expanduser()
    if is_artifact(path) or path.suffix.lower() == ".hal":
        fields = {name: value for name, value in config_fields(config).items() if name not in ("inputs", "source")}
        compiled = hal.load(path, flags.trust, **fields)
        processor = getattr(compiled, "processor", None)
    else:
        loaded = _load(flags, _checked(config), generating=True)
        compiled, processor = hal.compile(loaded.model, config, inputs=None), loaded.processor
    with compiled:
        _stream_answer(terminal, flags, compiled, processor)


def _stream_answer(terminal: Terminal, flags: Namespace, compiled: hal.CompiledModel, processor: Any) -> None:
    """Generate with the model's own generation config, but with one beam, since beams cannot be streamed."""
    generate, tokenizer = compiled.generate, tokenizer_of(processor)
    if compiled.main_input_name != "input_ids":
        message = f"the model takes {compiled.main_input_name}, not text"
        raise InputError(message, help="call generate() on it from Python", stage="inputs")
    if tokenizer is None:
        help = "name a checkpoint that has one, or save the artifact with one: fast.save(path, tokenizer)"
        raise InputError("the model has no tokenizer, so it takes no text", help=help, stage="inputs")
    prompt = prompt_inputs(tokenizer, flags.prompt, flags.chat)
    inputs = {name: tensor.to(compiled.device) for name, tensor in prompt.items()}
    times, limit = [time.perf_counter()], flags.new_tokens
    streamer = text_streamer(tokenizer, lambda: times.append(time.perf_counter()), terminal.stream)
    generate(**inputs, max_new_tokens=limit, max_length=None, num_beams=1, num_return_sequences=1, streamer=streamer)
    later = times[1:] if len(times) > 2 else times  # The speed leaves out the first token, which may have compiled.
    answer = {
        "text": terminal.streamed,
        "prompt_tokens": inputs["input_ids"].shape[1],
        "new_tokens": len(times) - 1,
        "first_token_seconds": times[1] - times[0],
        "tokens_per_second": (len(later) - 1) / (later[-1] - later[0]),
        "compilations": compiled.report.compilations,
    }
    terminal.stream("\n")
    terminal.say(views.generation_speed(answer))
    terminal.show(answer)


def bench(terminal: Terminal, flags: Namespace) -> None:
    """Time the backends that the flags or the config name, or else all usable ones. It fails only if all of them do."""
    config = _config(flags)
    if config.training or config.gradients:
        raise ConfigError("hal bench times inference only", code="not-supported", help="remove training and gradients")
    named = flags.backends or [config.backend] * ("backend" in config.model_fields_set)
    if config.options and len(named) != 1:
        raise ConfigError("options belong to one backend", code="usage", help="name exactly one with --backend")
    configs = [resolve_config(config, {"backend": name}) for name in dict.fromkeys(named or usable_backends())]
    configs = list(map(_checked, configs)) if named else configs
    loaded = _require_inputs(flags, _load(flags, config))
    model = source_model(loaded.model, config)
    rows = on_threads(config.threads, benchmark, model, configs, loaded.inputs, flags.rounds)
    errors = [row.error for row in rows if row.error]
    error = errors[0] if errors and len(errors) == len(rows) - 1 else None  # One of the rows is eager's.
    terminal.show({"results": [row.to_dict() for row in rows]}, *views.bench(rows, terminal.width), error=error)


def profile(terminal: Terminal, flags: Namespace) -> None:
    config = _checked(_config(flags))
    if config.training or config.gradients or config.target:
        message = "hal profile times inference on this machine"
        raise ConfigError(message, code="not-supported", help="remove training, gradients and target")
    loaded = _require_inputs(flags, _load(flags, config))
    times = on_threads(config.threads, profile_model, loaded.model, config, loaded.inputs, flags.rounds)
    terminal.show(asdict(times), *views.profile(times, flags.top))


def conformance(terminal: Terminal, flags: Namespace) -> None:
    from hal.conformance import Suite

    dtypes, options = flags.dtypes or ["float32"] * (flags.wide or flags.gradients), _settings(flags.set or [])
    suite = Suite(wide=dtypes, gradients=flags.gradients, timeout=flags.seconds, options=options, **flags.fields)
    chosen = suite.select(flags.only or [])
    with terminal.counting(len(chosen)) as advance:
        report = suite.run(chosen, flags.jobs or min(usable_cpus(), 8), advance)
    terminal.show(report.to_dict(), *views.conformance(report))
    terminal.exit_code = 0 if report.ok else 1


def _config(flags: Namespace, debug: bool = False) -> Config:
    return resolve_config(flags.config, {**_overrides(flags), "debug": True} if debug else _overrides(flags))


def _overrides(flags: Namespace) -> dict[str, Any]:
    overrides = dict(flags.fields)
    if "optimizer" in overrides:  # Such as "adamw,lr=1e-4,betas=[0.9,0.98]".
        name, *settings = re.split(r",(?=\s*\w+\s*=)", overrides["optimizer"])
        overrides["optimizer"] = {**_settings(settings), "name": name}
    if flags.set:
        overrides["options"] = _settings(flags.set)
    return overrides


def _load(flags: Namespace, config: Config, generating: bool = False) -> Loaded:
    """Load the model. Its inputs come from the flags, or else from the config, or else with the model."""
    given = read_inputs(getattr(flags, "inputs", None) or [])
    loaded = load_model(flags.model, flags.trust, generating, _generation_dtype(config) if generating else None)
    if generating and not generates(loaded.model):
        message = f"{flags.model} is a {type(loaded.model).__name__}, which does not generate"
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


def _require_inputs(flags: Namespace, loaded: Loaded) -> Loaded:
    if loaded.inputs is None:
        help = "add one for each argument, such as --input 'float32[1,3,224,224]'"
        raise InputError(f"{flags.model} brings no example inputs", help=help, stage="inputs")
    return loaded


def _generation_dtype(config: Config) -> torch.dtype | None:
    """The dtype to load in: float32 for a CPU, which is slow at the 16 bits that most checkpoints have."""
    selection = None if config.backend == AUTO else select(config)
    device = selection.device.name if selection and selection.device else "cpu"
    is_cpu = (choose_target(selection.plugin, config.target).device if selection and config.target else device) == "cpu"
    return torch.float32 if config.precision in ("float32", "tf32") or (config.precision is None and is_cpu) else None


def _compile_others(compiled: hal.CompiledModel, loaded: Loaded) -> None:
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
    if hal.read_config(config).backend == AUTO:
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


def _settings(texts: Sequence[str]) -> dict[str, Any]:
    """Read each KEY=VALUE, as --set takes them."""
    settings = {}
    for text in texts:
        key, equals, value = text.partition("=")
        if not equals or not key.strip():
            raise ConfigError(f"--set {text!r} is not KEY=VALUE", code="usage", help="write, say, --set runtime=iree")
        settings[key.strip()] = _literal(value.strip())
    return settings


def _literal(text: str) -> Any:
    """The text as JSON or as a Python literal, if it reads as either; otherwise the text itself."""
    for parse in (json.loads, ast.literal_eval):
        with contextlib.suppress(ValueError, SyntaxError, TypeError, RecursionError, MemoryError):
            return parse(text)
    return text
