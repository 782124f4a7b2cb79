"""Loading plugins from entry points. A faulty one is recorded, and harms no other."""

from __future__ import annotations

import inspect
import re
import threading
from dataclasses import dataclass
from functools import partial
from importlib import metadata

import pluggy

from hal.contract import hooks
from hal.contract.options import Options
from hal.contract.records import Backend
from hal.errors import BackendNotFoundError, PluginError, suggest, summarize
from hal.registry.calls import Plugin
from hal.registry.patience import Attempt

ENTRY_POINT_GROUP = "hal"
_DISTRIBUTION = "torch-hal"


@dataclass(frozen=True)
class Fault:
    """A plugin that could not be loaded."""

    name: str
    origin: str
    cause: Exception

    def error(self) -> PluginError:
        """The fault, as it is raised to whoever asks for this plugin."""
        reason = self.cause.message if isinstance(self.cause, PluginError) else summarize(self.cause)
        error = PluginError(
            f"the plugin {self.name!r} from {self.origin} failed to load: {reason}",
            code="plugin-load",
            help=f"upgrade, repair or uninstall {self.origin}",
            backend=self.name,
            stage="load",
        )
        error.__cause__ = self.cause
        return error


class Registry:
    """The backends that loaded, and the plugins that did not."""

    def __init__(self) -> None:
        self.backends: dict[str, Plugin] = {}
        self.faults: list[Fault] = []
        self._manager = _new_manager()

    def load_entry_points(self) -> None:
        """Import and register every installed plugin."""
        imports = [(point, origin, Attempt(partial(_import, point))) for point, origin in _entry_points()]
        for point, origin, attempt in imports:
            try:
                self._register(*attempt.result(), point.name, origin)
            except Exception as error:
                self.faults.append(Fault(point.name, origin, error))

    def find(self, name: str) -> Plugin:
        """The backend with this name or alias."""
        names = self._names()
        if name in names:
            return names[name]
        for fault in self.faults:
            if fault.name.lower() == name:
                raise fault.error()
        raise BackendNotFoundError(
            f"there is no backend named {name!r}",
            notes=[f"installed backends: {', '.join(sorted(self.backends))}"],
            help=suggest(name, [*names, *(fault.name for fault in self.faults)]),
            stage="config",
        )

    def _names(self) -> dict[str, Plugin]:
        return {name: p for p in self.backends.values() for name in (p.backend.name, *p.backend.aliases)}

    def _register(self, implementation: object, backend: Backend | None, name: str, origin: str) -> None:
        if backend is not None:
            taken = self._names()
            for claimed in (backend.name, *backend.aliases):
                if claimed in taken:
                    raise PluginError(f"duplicate backend: {taken[claimed].origin} already provides {claimed!r}")
        if self._manager.is_registered(implementation):
            raise PluginError(f"duplicate plugin: it is loaded as {self._manager.get_name(implementation)}")
        self._manager.register(implementation, f"{name} ({origin})")
        if backend is not None:
            self.backends[backend.name] = Plugin(backend, origin, implementation, self._manager)


def _new_manager() -> pluggy.PluginManager:
    manager = pluggy.PluginManager("hal")
    manager.add_hookspecs(hooks)
    return manager


def _entry_points() -> list[tuple[metadata.EntryPoint, str]]:
    """hal's own first, so that a stranger cannot take a bundled backend's name; then by name."""
    found: dict[tuple[bool, str, str], tuple[metadata.EntryPoint, str]] = {}
    for distribution in metadata.distributions():
        for point in distribution.entry_points:
            if point.group == ENTRY_POINT_GROUP:
                project = str(distribution.metadata["Name"])
                key = (project != _DISTRIBUTION, point.name, project)
                found.setdefault(key, (point, f"{project} {distribution.version}"))
    return [found[key] for key in sorted(found)]


def _import(point: metadata.EntryPoint) -> tuple[object, Backend | None]:
    implementation = point.load()
    return implementation, _inspect(implementation)


def _inspect(implementation: object) -> Backend | None:
    """Check a plugin against the contract in a manager of its own, where a failure leaves no debris."""
    if inspect.isclass(implementation):
        raise PluginError("its entry point names a class; it must name a module or an instance")
    manager = _new_manager()
    try:
        manager.register(implementation, getattr(implementation, "__name__", "plugin"))
    except pluggy.PluginValidationError as error:
        raise PluginError(" ".join(str(error).split())) from error
    implemented = {caller.name for caller in manager.get_hookcallers(implementation) or ()}
    backend = manager.hook.hal_backend() if "hal_backend" in implemented else None
    if isinstance(backend, Backend) and backend.contract > hooks.CONTRACT_VERSION:
        raise PluginError(
            f"it needs plugin contract {backend.contract}, and this hal has {hooks.CONTRACT_VERSION}: upgrade hal"
        )
    try:
        manager.check_pending()
    except pluggy.PluginValidationError as error:
        known = [name for name in dir(hooks) if name.startswith("hal_")]
        unknown = min(implemented.difference(known))
        raise PluginError(f"it implements the unknown hook {unknown!r}; {suggest(unknown, known)}") from error
    if not implemented:
        raise PluginError("it implements no hook; mark each with @hal.plugin.hookimpl")
    if "hal_backend" not in implemented and not _does_backend_work(manager):
        return None
    missing = [name for name in hooks.REQUIRED_HOOKS if name not in implemented]
    if missing:
        raise PluginError(f"it lacks the hook {' and '.join(missing)}")
    return _checked(backend)


def _does_backend_work(manager: pluggy.PluginManager) -> bool:
    """A plugin that is no backend may wrap these hooks, but not answer them for every backend."""
    answers = [impl for name in hooks.REQUIRED_HOOKS for impl in getattr(manager.hook, name).get_hookimpls()]
    return any(not (impl.wrapper or impl.hookwrapper) for impl in answers)


def _checked(backend: object) -> Backend:
    if not isinstance(backend, Backend):
        raise PluginError(f"hal_backend returned {type(backend).__name__}, not a hal.plugin.Backend")
    if isinstance(backend.aliases, str):
        raise PluginError("its aliases must be a tuple of names")
    for name in (backend.name, *backend.aliases):
        if not isinstance(name, str) or not re.fullmatch(r"[a-z][a-z0-9_-]*", name) or name == "auto":
            raise PluginError(f"{name!r} cannot name a backend; use lowercase letters, digits, '-' and '_'")
    if not (inspect.isclass(backend.options) and issubclass(backend.options, Options)):
        raise PluginError("its options must be a subclass of hal.plugin.Options")
    return backend


_registry: Registry | None = None
_loading = threading.Lock()


def registry() -> Registry:
    """The process's registry, loaded on first use."""
    global _registry
    with _loading:
        if _registry is None:
            loaded = Registry()
            loaded.load_entry_points()
            _registry = loaded
        return _registry
