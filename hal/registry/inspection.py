"""Checking a plugin against the contract."""

from __future__ import annotations

import inspect
import re

import pluggy

from hal.contract import hooks
from hal.contract.options import Options
from hal.contract.records import Backend
from hal.errors import PluginError, suggest


def new_manager() -> pluggy.PluginManager:
    """A manager that knows hal's hooks."""
    manager = pluggy.PluginManager("hal")
    manager.add_hookspecs(hooks)
    return manager


def inspect_plugin(implementation: object) -> Backend | None:
    """Check a plugin against the contract in a manager of its own, where a failure leaves no debris."""
    if inspect.isclass(implementation):
        raise PluginError("it is a class, and must be a module or an instance")
    manager = new_manager()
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
    if not _does_backend_work(manager):
        return None
    missing = [name for name in hooks.REQUIRED_HOOKS if name not in implemented]
    if missing:
        raise PluginError(f"it lacks the hook {' and '.join(missing)}")
    return _checked(backend)


def _does_backend_work(manager: pluggy.PluginManager) -> bool:
    """Whether it implements a required hook itself. A plugin that is no backend may only wrap those."""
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
