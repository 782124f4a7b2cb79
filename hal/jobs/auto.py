"""`backend="auto"`: compile on everything that is usable here, and keep the fastest."""

from __future__ import annotations

import contextlib
import functools
import json
import statistics
from dataclasses import asdict, replace
from typing import Any, Mapping, Sequence

from torch import nn

from hal.bench.timing import interleaved
from hal.compiler.selection import Selection, select
from hal.config.schema import Config
from hal.dispatch.dispatcher import Dispatcher
from hal.dispatch.variants import Variants
from hal.errors import (
    CompileError,
    CompileTimeoutError,
    ConfigError,
    HalError,
    UnavailableError,
    VerificationError,
    closed_error,
    suggest,
)
from hal.frontend.calls import Binder
from hal.frontend.examples import example_arguments
from hal.frontend.isolation import isolated
from hal.frontend.locking import compile_lock_for
from hal.frontend.saved import read_source
from hal.frontend.shadow import slots
from hal.jobs.forward.dispatcher import ForwardDispatcher
from hal.registry.discovery import devices
from hal.registry.loading import registry
from hal.report import Candidate, pending_report
from hal.stages import stage, task
from hal.store import cache

AUTO = "auto"
_ROUNDS, _CLOSE_ROUNDS = 3, 12
_CLOSE = 1.3
"""Two candidates within this ratio of each other are timed again, for more rounds."""
_CHOICE = "choice.json"


class Chooser:
    """Chooses once, on the examples or at the first call. Later signatures stay with that choice."""

    def __init__(self, model: nn.Module, config: Config) -> None:
        check_auto(config)
        self.model = model
        self.config = config
        self.chosen: Dispatcher | None = None
        self.report = pending_report(AUTO)
        self._closed = False
        if config.inputs is not None:
            self.choose(*example_arguments(config.inputs, model, 1))

    def call(self, args: Sequence[Any], kwargs: Mapping[str, Any]) -> Any:
        """Run the chosen program, choosing one first if there is none yet."""
        return (self.chosen or self.choose(args, kwargs)).call(args, kwargs)

    def update(self, **how: bool) -> None:
        """Tell the chosen program of a change to the model."""
        if self.chosen is not None:
            self.chosen.update(**how)

    def close(self) -> None:
        """Close the chosen program, and refuse to choose one later."""
        self._closed = True
        if self.chosen is not None:
            self.chosen.close()

    def choose(self, args: Sequence[Any], kwargs: Mapping[str, Any]) -> Dispatcher:
        """The fastest program for a call like this one."""
        with compile_lock_for(self.model):
            if self._closed:
                raise closed_error()
            if self.chosen is None:
                selections, absent = candidates(self.model, self.config)
                key = self._key(selections, args, kwargs)
                remembered = self._remembered(key, selections, args, kwargs)
                self.chosen, rows = remembered or self._fastest(selections, absent, args, kwargs)
                self.chosen.variants.candidates = self.chosen.report.candidates = rows
                if key is not None:
                    cache.keep(key, {_CHOICE: json.dumps([asdict(row) for row in rows]).encode()})
                if self._closed:  # Another thread closed it while this one chose.
                    self.chosen.close()
            return self.chosen

    def _start(self, selection: Selection, args: Sequence[Any], kwargs: Mapping[str, Any]) -> Dispatcher:
        """Compile on the selection's one route. Later signatures prefer that route, but may take another."""
        program = ForwardDispatcher(selection, read_source(self.model, selection.config.quantize))
        program.change(Variants.start)
        program.prepare(args, kwargs)
        if self.config.route is None:
            selection.preferred_route = selection.config.route
            selection.config = selection.config.model_copy(update={"route": None})
        return program

    def _fastest(
        self, selections: list[Selection], absent: list[Candidate], args: Sequence[Any], kwargs: Mapping[str, Any]
    ) -> tuple[Dispatcher, list[Candidate]]:
        """Time each candidate against the best so far, so that only two programs are in memory at once."""
        best: tuple[Dispatcher, Candidate] | None = None
        rows, errors, too_slow = [], [], set()
        for number, selection in enumerate(selections):
            row = candidate_of(selection)
            rows.append(row)
            if row.backend in too_slow:
                row.reason = "skipped: it would repeat the work on which another of its routes ran out of time"
                continue
            try:
                with task("candidate", number, len(selections)), contextlib.ExitStack() as undo:
                    program = self._start(selection, args, kwargs)
                    undo.callback(program.close)
                    mine, theirs = _time_against(program, best and best[0])
                    undo.pop_all()
            except HalError as error:
                if error.stage in ("eager", "inputs") and error.code != "batch-size":  # No backend would do better.
                    raise
                row.reason = f"{error.code}: {error.message}"
                errors.append(error)
                if (
                    isinstance(error, CompileTimeoutError) and not selection.slow_routes
                ):  # The routes share what was slow.
                    too_slow.add(row.backend)
                continue
            # Scaled to the first timing of the best, since the machine's own speed drifts between timings.
            row.seconds = mine if best is None else mine / theirs * (best[1].seconds or theirs)
            loser, best = (best, (program, row)) if mine < theirs else ((program, row), best)
            if loser is not None:
                loser[0].close()
        if best is None:
            raise _nothing_works([*rows, *absent], errors)
        best[1].chosen = True
        for row in rows:
            if row.seconds and best[1].seconds and not row.chosen:
                row.reason = f"slower: it takes {row.seconds / best[1].seconds:.2f}x the time"
        return best[0], [*rows, *absent]

    def _remembered(
        self, key: cache.Key | None, selections: list[Selection], args: Sequence[Any], kwargs: Mapping[str, Any]
    ) -> tuple[Dispatcher, list[Candidate]] | None:
        """The program that an earlier run chose, if the cache has that choice and the program still compiles."""
        files = key and cache.fetch(key)
        with contextlib.suppress(HalError, ValueError, TypeError, KeyError, StopIteration):
            rows = [Candidate(**{**data, "remembered": True}) for data in json.loads((files or {})[_CHOICE])]
            winner = next(row for row in rows if row.chosen)
            return self._start(next(t for t in selections if candidate_of(t).name == winner.name), args, kwargs), rows
        return None

    def _key(self, selections: list[Selection], args: Sequence[Any], kwargs: Mapping[str, Any]) -> cache.Key | None:
        """The cache's key for the choice. The key may be loose: a remembered choice is still compiled and verified."""
        if not self.config.cache:
            return None
        modules = [(name, type(module).__qualname__) for name, module in self.model.named_modules()]
        weights = [(name, slot.tensor.shape, slot.tensor.dtype) for name, slot in slots(self.model).items()]
        with isolated():
            source = read_source(self.model)
            toolchains = {
                candidate_of(each).name: repr(each.plugin.toolchain(each.request(source))) for each in selections
            }
        parts = {
            "architecture": cache.digest(repr((modules, weights))),
            "signature": str(Binder(self.model).bind(args, kwargs).describe()),
            "config": repr(self.config.model_dump(exclude={"inputs", "source"})),
            **toolchains,
        }
        return cache.Key(f"the choice for {type(self.model).__name__}", parts)


def check_auto(config: Config) -> None:
    """Raise for a config that cannot go with "auto", whose `options` are tables by backend."""
    if config.training or config.gradients or config.optimizer is not None:
        raise ConfigError('backend="auto" cannot train', code="not-supported", help="name a backend", stage="config")
    if config.target is not None:
        message = 'backend="auto" times what runs here, so it cannot compile for a target'
        raise ConfigError(message, code="not-supported", help="name a backend", stage="config")
    backends = registry().backends
    for name, options in config.options.items():
        if name not in backends or not isinstance(options, Mapping):
            raise ConfigError(
                f'with backend="auto", options holds a table for each backend, and {name!r} is not one',
                code="unknown-key",
                help='write, say, options={"mhlo": {"runtime": "xla"}}; ' + suggest(name, backends),
                stage="config",
            )
        select(Config(backend=name, options=options)).checked()


def candidates(model: nn.Module, config: Config) -> tuple[list[Selection], list[Candidate]]:
    """A selection for each route on each kind of real device; and a row that says why for each backend with none."""
    selections, absent = [], []
    rows = devices()
    for backend in dict.fromkeys(row.backend for row in rows):
        own = [row for row in rows if row.backend == backend]
        named = [row for row in own if config.device in (None, row.name.lower(), row.name.lower().partition(":")[0])]
        ready = {row.name.partition(":")[0]: row for row in reversed(named) if row.status == "ready"}
        if not ready:
            row = (named or own)[0]
            reason = f"{row.status}: {row.reason or 'auto takes only real devices'}" if named else "no such device"
            absent.append(Candidate(backend, row.name, reason=reason))
        for row in reversed(list(ready.values())):
            fields = {"backend": backend, "device": row.name.lower(), "options": config.options.get(backend, {})}
            try:
                own_config = config.model_copy(update={**fields, "inputs": None})
                selection = select(own_config).checked()
                with isolated():
                    routes = selection.routes(selection.request(read_source(model)))
                configs = [own_config.model_copy(update={"route": route}) for route in routes]
                selections += [replace(selection, config=each, slow_routes={}) for each in configs]
            except HalError as error:
                absent.append(Candidate(backend, row.name, reason=f"{error.code}: {error.message}"))
    return selections, absent


def candidate_of(selection: Selection) -> Candidate:
    """The selection's row in the report."""
    return Candidate(selection.plugin.backend.name, selection.device_name, selection.config.route)


def _time_against(program: Dispatcher, best: Dispatcher | None) -> tuple[float, float]:
    """The median seconds of a call of `program`, and of `best`, which are infinite if there is no best yet."""
    programs = [program] if best is None else [program, best]
    variants = [each.change(Variants.latest) for each in programs]
    with stage("timing"), isolated():
        for rounds in (_ROUNDS, _CLOSE_ROUNDS):
            samples = interleaved(
                {each: functools.partial(each.run_example, each.call.tensors) for each in variants}, rounds
            )
            mine, theirs = (*map(statistics.median, samples.values()), float("inf"))[:2]
            if not 1 / _CLOSE < mine / theirs < _CLOSE:
                break
    return mine, theirs


def _nothing_works(rows: list[Candidate], errors: list[HalError]) -> HalError:
    kind = CompileError if any(not isinstance(error, UnavailableError) for error in errors) else UnavailableError
    error = kind(
        "no backend can run this model here",
        code="no-candidate",
        notes=[f"{row.name}: {row.reason}" for row in rows],
        help="name one backend to see its whole error",
        backend=AUTO,
        stage="compile",
    )
    error.__cause__ = min(errors, key=lambda each: not isinstance(each, VerificationError), default=None)
    return error
