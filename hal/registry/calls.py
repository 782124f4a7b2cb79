"""Calling plugin code, which may answer wrongly, raise, exit or never return. Each failure becomes a `HalError`."""

from __future__ import annotations

import inspect
import os
import re
import threading
import time
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import dataclass, replace
from typing import Any, Callable, Generic, Iterable, Iterator, Mapping, TypeVar, get_args

import pluggy

import hal
from hal.contract.executable import Executable
from hal.contract.records import Backend, Batching, Device, Finding, Status, Table, Target, Toolchain
from hal.contract.request import Request
from hal.errors import (
    FAILED_ASSERTION,
    ArtifactError,
    CompileError,
    ConfigError,
    HalError,
    HalWarning,
    PluginError,
    UnavailableError,
    summarize,
)
from hal.host import installed
from hal.stages import reraise_if_from_signal, stage

T = TypeVar("T")

DEFAULT_SECONDS = 20.0
# Each call gets a head start, so healthy plugins import one at a time, while hung plugins time out together.
_HEAD_START_SECONDS = 3.0


@dataclass(frozen=True)
class Plugin:
    """A loaded backend, with a typed method for each hook."""

    backend: Backend
    origin: str
    implementation: object
    manager: pluggy.PluginManager

    @property
    def package(self) -> str:
        """The top package of the plugin's code."""
        implementation = self.implementation
        module = implementation.__name__ if inspect.ismodule(implementation) else type(implementation).__module__
        return module.partition(".")[0]

    def implements(self, hook: str) -> bool:
        """Whether the backend itself has this hook."""
        return any(impl.plugin is self.implementation for impl in getattr(self.manager.hook, hook).get_hookimpls())

    def devices(self, until: Callable[[Device], bool] = lambda device: False) -> list[Device]:
        """The backend's devices, each marked with the backend's name, up to the first that `until` accepts."""
        found = []
        with self.translating("discovery", UnavailableError):
            for device in self._each("hal_devices", Device):
                if not isinstance(device.name, str) or device.status not in get_args(Status):
                    raise self._breach("hal_devices", device, f"a name, and a status from {get_args(Status)}")
                found.append(replace(device, backend=self.backend.name))
                if until(device):
                    break
        return found

    def targets(self) -> list[Target]:
        """The backend's targets, each marked with the backend's name."""
        with self.translating("discovery", PluginError):
            return [replace(target, backend=self.backend.name) for target in self._each("hal_targets", Target)]

    def read_config(self, source: str) -> Mapping[str, Any] | None:
        """Config fields, if the source is in this vendor's own format."""
        with self.translating("config", PluginError):
            fields = self._call("hal_read_config", source=source)
            if fields is not None and not isinstance(fields, Mapping):
                raise self._breach("hal_read_config", fields, "a mapping or None")
            return fields

    def validate(self, request: Request) -> list[Finding]:
        """Every finding about the request. An error that the hook raises is a finding too."""
        findings: list[Finding] = []
        with self.translating("validate", PluginError):
            try:
                for answer in self._call("hal_validate_config", request=request):
                    for finding in answer:
                        if not isinstance(finding, (HalError, HalWarning, Table)):
                            raise self._breach("hal_validate_config", finding, "errors, warnings and tables")
                        findings.append(finding)
            except HalError as error:
                findings.append(error)
        for finding in findings:
            if isinstance(finding, HalError):
                finding.backend, finding.stage = self.backend.name, finding.stage or "validate"
        return findings

    def batching(self, request: Request) -> Batching | None:
        """How the device splits a batch."""
        with self.translating("validate", PluginError):
            batching = self._call("hal_batching", request=request)
            if batching is not None and not isinstance(batching, Batching):
                raise self._breach("hal_batching", batching, "a Batching or None")
            return batching

    def assert_available(self, request: Request) -> None:
        """Raise unless the request can run here."""
        with self.translating("availability", UnavailableError):
            self._call("hal_assert_available", request=request)

    def routes(self, request: Request) -> list[str]:
        """The backend's routes, in the order to try; empty if it has only one way to compile."""
        with self.translating("compile", PluginError):
            return list(self._each("hal_routes", str, request=request))

    def known_failures(self, request: Request) -> Mapping[str, str]:
        """Patterns of conformance cases that are known to fail, with reasons."""
        with self.translating("conformance", PluginError):
            known = self._call("hal_known_failures", request=request) or {}
            if not isinstance(known, Mapping) or not all(isinstance(pattern, str) for pattern in known):
                raise self._breach("hal_known_failures", known, "a mapping from patterns to reasons")
            return known

    @property
    def caches_by_graph(self) -> bool:
        """Whether the cache's key for this backend includes the model's graph, so that the model must export."""
        return not self.backend.needs_model and self.implements("hal_load")

    def dry_run(self, request: Request) -> None:
        """Raise the error that compiling would, as far as the backend can tell quickly."""
        with self.translating("compile", CompileError):
            self._call("hal_dry_run", request=request)
            if self.caches_by_graph and not self.implements("hal_dry_run"):  # Other backends may need no graph.
                request.graph()

    def decompositions(self) -> Mapping[Any, Any]:
        """The backend's table of operators to decompose, or to keep whole, in its graphs."""
        with self.translating("export", PluginError):
            table = self._call("hal_decompositions") or {}
            if not isinstance(table, Mapping):
                raise self._breach("hal_decompositions", table, "a mapping or None")
            return table

    def compile(self, request: Request) -> Executable:
        with self.translating("compile", CompileError):
            return self._executable("hal_compile", request=request)

    def anticipate(self, request: Request, cleanup: ExitStack) -> None:
        """Let the backend work on a request that is likely to come, until `cleanup` closes."""
        with self.translating("compile", CompileError):
            for drop in self._call("hal_anticipate", request=request):
                cleanup.callback(drop)

    def toolchain(self, request: Request) -> Toolchain:
        """The backend's toolchain, with the versions of hal, torch and the plugin added."""
        with self.translating("compile", PluginError):
            own = self._call("hal_toolchain", request=request) or Toolchain({})
            if not isinstance(own, Toolchain):
                raise self._breach("hal_toolchain", own, "a Toolchain or None")
            versions = {"hal": hal.__version__, **installed("torch"), "the plugin": self.origin, **own.versions}
            kind = request.device.name.partition(":")[0] if request.device else ""
            return Toolchain({str(tool): str(version) for tool, version in versions.items()}, str(own.target) or kind)

    def save(self, executable: Executable) -> dict[str, bytes]:
        """The executable's files, if it has any and the backend can load them."""
        with self.translating("save", ArtifactError):
            files = executable.save() if self.implements("hal_load") else {}
            for name, content in files.items():
                if not re.fullmatch(r"\w[\w.-]{0,99}", name, re.ASCII) or not isinstance(content, bytes):
                    raise self._breach("Executable.save", name, "bytes, under names of letters, digits, '.' and '-'")
            return dict(files)

    def load(self, request: Request, files: Mapping[str, bytes]) -> Executable:
        with self.translating("load", ArtifactError):
            return self._executable("hal_load", request=request, files=files)

    @contextmanager
    def translating(self, name: str, kind: type[HalError]) -> Iterator[None]:
        """Run plugin code as the stage `name`; any other exception than hal's becomes the cause of a `kind`."""
        with stage(name):
            try:
                yield
            except (Exception, SystemExit) as error:
                raise self.translate(error, kind, name)  # noqa: B904 - translate() sets the cause

    def translate(self, error: BaseException, kind: type[HalError], name: str) -> HalError:
        """The error as one of hal's, marked with this backend and the stage `name`.

        A signal handler's exception is no fault of the backend's, and is raised as it is.
        """
        reraise_if_from_signal(error)
        if isinstance(error, HalError):
            translated = error
        else:
            translated = kind(
                f"the {self.backend.name} backend failed at the {name} stage: {summarize(error)}",
                help=f"see the chained exception (--debug on the command line); the plugin is from {self.origin}",
            )
            translated.__cause__ = error
        translated.is_model_assertion = FAILED_ASSERTION in translated.message
        translated.backend = translated.backend or self.backend.name
        translated.stage = translated.stage or name
        return translated

    def _call(self, hook: str, **arguments: object) -> Any:
        # Only the other backends are left out, so that plugins which wrap hooks still take part.
        impls = self.manager.hook.hal_backend.get_hookimpls()
        backends = [impl.plugin for impl in impls if not (impl.wrapper or impl.hookwrapper)]
        if not any(plugin is self.implementation for plugin in backends):
            message = f"the {self.backend.name} backend was switched off or unregistered"
            raise UnavailableError(message, code="disabled", help="compile the model again, on another backend")
        others = [plugin for plugin in backends if plugin is not self.implementation]
        return self.manager.subset_hook_caller(hook, others)(**arguments)

    def _executable(self, hook: str, **arguments: object) -> Executable:
        executable = self._call(hook, **arguments)
        if not isinstance(executable, Executable):
            raise self._breach(hook, executable, "a hal.plugin.Executable")
        return executable

    def _each(self, hook: str, kind: type[T], **arguments: object) -> Iterator[T]:
        answer = self._call(hook, **arguments)
        if isinstance(answer, str) or not (answer is None or isinstance(answer, Iterable)):
            raise self._breach(hook, answer, f"a list of {kind.__name__}")
        for item in answer or ():
            if not isinstance(item, kind):
                raise self._breach(hook, item, f"a list of {kind.__name__}")
            yield item

    def _breach(self, hook: str, answer: object, expected: str) -> PluginError:
        """The error for a hook whose answer breaks the contract."""
        return PluginError(
            f"{hook} of the {self.backend.name} backend gave {answer!r:.200}; the contract asks for {expected}",
            help=f"upgrade {self.origin}, or report this to its authors",
        )


class TimedCall(Generic[T]):
    """Runs `work` on a daemon thread, which is abandoned if it hangs."""

    def __init__(self, work: Callable[..., T], *arguments: object) -> None:
        self._seconds = probe_seconds()
        self._deadline = time.monotonic() + self._seconds
        self._results: list[T] = []
        self._error: BaseException | None = None
        self._thread = threading.Thread(target=self._run, args=(work, *arguments), name="hal-probe", daemon=True)
        self._thread.start()
        self._thread.join(min(_HEAD_START_SECONDS, self._seconds))

    def _run(self, work: Callable[..., T], *arguments: object) -> None:
        try:
            self._results.append(work(*arguments))
        except Exception as error:
            self._error = error
        except BaseException as error:
            self._error = RuntimeError(f"the plugin tried to end the process with {error!r}")

    def result(self) -> T:
        """The work's result. Raises the work's exception, or TimeoutError."""
        self._thread.join(max(0.0, self._deadline - time.monotonic()))
        if self._error is not None:
            raise self._error
        if not self._results:
            raise TimeoutError(f"timed out: no answer in {self._seconds:g} s (HAL_PROBE_TIMEOUT sets the limit)")
        return self._results[0]


def probe_seconds() -> float:
    """How long `hal_devices` may take."""
    text = os.environ.get("HAL_PROBE_TIMEOUT") or str(DEFAULT_SECONDS)
    with suppress(ValueError):
        if 0 < float(text) < threading.TIMEOUT_MAX:
            return float(text)
    raise ConfigError(
        f"HAL_PROBE_TIMEOUT={text!r} is not a number of seconds above 0",
        code="invalid-value",
        help="correct or unset the environment variable",
    )
