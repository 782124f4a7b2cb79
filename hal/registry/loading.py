"""Loading plugins, and checking each against the contract. A faulty plugin is recorded, and affects no other."""

from __future__ import annotations

import inspect
import os
import re
import threading
from dataclasses import dataclass
from importlib import metadata

import pluggy

from hal.contract import hooks
from hal.contract.options import Options
from hal.contract.records import Backend
from hal.errors import BackendNotFoundError, HalError, PluginError, UnavailableError, suggest, summarize
from hal.registry.calls import Plugin, TimedCall
from hal.stages import reraise_if_from_signal

ENTRY_POINT_GROUP = "hal"
_DISTRIBUTION = "torch-hal"
_DISABLED = "HAL_DISABLE_PLUGINS"


@dataclass(frozen=True)
class Fault:
    """A plugin that could not be loaded; or, with no `cause`, one that was switched off."""

    name: str
    origin: str
    cause: Exception | None

    def error(self) -> HalError:
        """The error to raise when this plugin is asked for."""
        if self.cause is None:
            return UnavailableError(
                f"the plugin {self.name!r} from {self.origin} is switched off",
                code="disabled",
                help=f"leave it out of {_DISABLED} and of hal.plugin.disable",
                backend=self.name,
                stage="load",
            )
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
        self._loaded: dict[str, tuple[object, str]] = {}
        self._load_entry_points()

    def _load_entry_points(self) -> None:
        """Import and register every installed plugin. One that is switched off is not even imported."""
        disabled = os.environ.get(_DISABLED, "").lower().replace(",", " ").split()
        imports = []
        for point, origin in _entry_points():
            if point.name.lower() in disabled:
                self.faults.append(Fault(point.name, origin, None))
            else:
                imports.append((point, origin, TimedCall(_import, point)))
        for point, origin, call in imports:
            try:
                self.add(*call.result(), point.name, origin)
            except Exception as error:
                reraise_if_from_signal(error)
                self.faults.append(Fault(point.name, origin, error))
        for name in disabled:  # A backend's name may differ from its entry point's.
            if name in self.names():
                self.disable(name)

    def add(self, implementation: object, backend: Backend | None, name: str, origin: str) -> None:
        """Register a plugin that `_inspect_plugin` has accepted."""
        taken = self.names()
        for claimed in (backend.name, *backend.aliases) if backend else ():
            if claimed in taken:
                raise PluginError(f"duplicate backend: {taken[claimed].origin} already provides {claimed!r}")
        if self._manager.is_registered(implementation):
            raise PluginError(f"duplicate plugin: it is loaded as {self._manager.get_name(implementation)}")
        name = backend.name if backend else name.lower()
        if name in self._loaded:
            raise PluginError(f"duplicate plugin: {self._loaded[name][1]} already has the name {name!r}")
        self._manager.register(implementation, f"{name} ({origin})")
        self._loaded[name] = implementation, origin
        if backend is not None:
            self.backends = {**self.backends, name: Plugin(backend, origin, implementation, self._manager)}

    def remove(self, name: str) -> tuple[str, str]:
        """Forget a plugin. Returns its own name, and its origin."""
        name = self.names()[name].backend.name if name in self.names() else name
        if name not in self._loaded:
            raise BackendNotFoundError(f"there is no plugin named {name!r}", help=suggest(name, self._loaded))
        implementation, origin = self._loaded.pop(name)
        self._manager.unregister(implementation)
        self.backends = {other: plugin for other, plugin in self.backends.items() if other != name}
        return name, origin

    def disable(self, name: str) -> None:
        """Remove a plugin, and record that it is switched off."""
        if name in self._loaded or not any(fault.name.lower() == name for fault in self.faults):
            self.faults.append(Fault(*self.remove(name), None))

    def find(self, name: str) -> Plugin:
        """The backend with this name or alias."""
        names = self.names()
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

    def names(self) -> dict[str, Plugin]:
        """The backends by name and alias."""
        return {name: p for p in self.backends.values() for name in (p.backend.name, *p.backend.aliases)}


def _entry_points() -> list[tuple[metadata.EntryPoint, str]]:
    """Entry points with their origins: hal's own first, so that no plugin can take a bundled backend's name."""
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
    return implementation, _inspect_plugin(implementation)


_registry: Registry | None = None
_loading = threading.Lock()


def registry() -> Registry:
    """The process's registry, loaded on first use."""
    global _registry
    with _loading:
        if _registry is None:
            _registry = Registry()
        return _registry


def register(plugin: object, name: str | None = None) -> str:
    """Add a module or an instance to this process, as an entry point would. Returns the plugin's name."""
    label = str(name or getattr(plugin, "__name__", type(plugin).__name__)).lower()
    loaded = registry()
    try:
        backend = _inspect_plugin(plugin)
        with _loading:
            loaded.add(plugin, backend, label, "this process")
    except (Exception, SystemExit) as error:
        reraise_if_from_signal(error)
        reason = error.message if isinstance(error, PluginError) else summarize(error)
        help = "correct it; to replace a plugin, call hal.plugin.unregister(name) first"
        raise PluginError(f"{label} cannot be registered: {reason}", code="plugin-load", help=help) from error
    label = backend.name if backend else label
    loaded.faults = [fault for fault in loaded.faults if fault.name != label or fault.cause]
    return label


def unregister(name: str) -> None:
    """Remove a plugin from this process, and free its name."""
    loaded = registry()
    with _loading:
        loaded.remove(name.lower())


def disable(name: str) -> None:
    """Switch a plugin off in this process. `hal devices` says so, and asking for it raises `UnavailableError`."""
    loaded = registry()
    with _loading:
        loaded.disable(name.lower())


def _new_manager() -> pluggy.PluginManager:
    manager = pluggy.PluginManager("hal")
    manager.add_hookspecs(hooks)
    return manager


def _inspect_plugin(implementation: object) -> Backend | None:
    """Check a plugin against the contract in a temporary manager, since a failed registration is not undone."""
    if inspect.isclass(implementation):
        raise PluginError("it is a class, and must be a module or an instance")
    manager = _new_manager()
    refusal = None
    try:
        manager.register(implementation, getattr(implementation, "__name__", "plugin"))
    except pluggy.PluginValidationError as error:
        refusal = error
    # The version comes first: a newer contract explains any hook or argument that is unknown here.
    describe = getattr(implementation, "hal_backend", None)
    backend = describe() if refusal and callable(describe) and not inspect.signature(describe).parameters else None
    backend = backend if refusal else manager.hook.hal_backend()
    if isinstance(backend, Backend) and backend.contract > hooks.CONTRACT_VERSION:
        raise PluginError(
            f"it needs plugin contract {backend.contract}, and this hal has {hooks.CONTRACT_VERSION}: upgrade hal"
        )
    if refusal:
        raise PluginError(" ".join(str(refusal).split())) from refusal
    implemented = {caller.name for caller in manager.get_hookcallers(implementation) or ()}
    try:
        manager.check_pending()
    except pluggy.PluginValidationError as error:
        known = [name for name in dir(hooks) if name.startswith("hal_")]
        unknown = min(implemented.difference(known))
        raise PluginError(f"it implements the unknown hook {unknown!r}; {suggest(unknown, known)}") from error
    if not implemented:
        raise PluginError("it implements no hook; mark each with @hal.plugin.hookimpl")
    required = [impl for name in hooks.REQUIRED_HOOKS for impl in getattr(manager.hook, name).get_hookimpls()]
    if all(impl.wrapper or impl.hookwrapper for impl in required):  # A plugin that is no backend may wrap those hooks.
        return None
    missing = [name for name in hooks.REQUIRED_HOOKS if name not in implemented]
    if missing:
        raise PluginError(f"it lacks the hook {' and '.join(missing)}")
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
