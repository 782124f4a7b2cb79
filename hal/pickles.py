"""The names by which pickles refer to hal, so that the rest of hal is free to move.

A pickle names each class and function by its module. A compiled model or a result that is pickled today names only
`rebuild`, which must stay here. The pickles of earlier releases name modules that are gone, and `_MOVED` says where
each name is now. `import hal` loads this module, so it imports the rest of hal only as a pickle is opened.
"""

from __future__ import annotations

import sys
from importlib import import_module
from types import ModuleType
from typing import Any

# Pickles hold these keys, and arguments for these functions: by name, and in the releases by position.
_BUILDERS = {
    "programs": "hal.api.compiling:from_programs",
    "model": "hal.api.compiling:from_model",
    "trainable": "hal.api.compiling:from_trainable",
    "record": "hal.store.encoding:empty_record",
}

_COMPILED = {
    "compile": "hal:compile",
    "load": "hal:load",
    "CompiledModel": "hal:CompiledModel",
    "_unpickled": "hal.pickles:_old_programs",
    "_compiled_again": "hal.api.compiling:from_model",
    "_trainable_again": "hal.api.compiling:from_trainable",
}
_REPORTS = {"Report": "hal:Report", "Candidate": "hal.report:Candidate", "CheckReport": "hal:CheckReport"}
_RECORD = {"_blank_record": "hal.store.encoding:empty_record"}
_LIGHTNING = "hal.integrations.lightning"
# By old module and name. No module of hal can take one of the old modules' names again.
_MOVED: dict[str, dict[str, str]] = {
    "hal.facade": {},
    "hal.facade.checking": {"check": "hal:check"},
    "hal.facade.compiled": _COMPILED,
    "hal.facade.reports": _REPORTS,
    "hal.api.compiled": _COMPILED,
    "hal.compiler.report": _REPORTS,
    "hal.store.layouts": _RECORD,
    "hal.store.stand_ins": _RECORD,
    "hal.runtime.training": {},
    "hal.runtime.training.resident": {"_Hook": "hal.jobs.train.resident:_Hook"},
    "hal.dynamo": {},
    "hal.dynamo.backend": {
        "dynamo_backend": "hal:dynamo_backend",
        "compile_graph": "hal.integrations.dynamo:compile_graph",
    },
    "hal.lightning.strategy": {"HalStrategy": "hal.lightning:HalStrategy"},
    "hal.lightning.modules": {"CompiledModules": f"{_LIGHTNING}.modules:CompiledModules"},
    "hal.lightning.steps": {
        name: f"{_LIGHTNING}.steps:{name}" for name in ("WholeSteps", "_Step", "_Targets", "_Deferred", "_defer")
    },
    "hal.lightning.hiding": {"_Hidden": f"{_LIGHTNING}.hiding:_Hidden"},
}


def rebuild(kind: str, arguments: dict[str, Any]) -> Any:
    """Make the object that was pickled as `rebuild, (kind, arguments)`."""
    return _find(_BUILDERS[kind])(**arguments)


class _OldModule(ModuleType):
    """A module of an earlier release, with only the names that pickles hold."""

    def __getattr__(self, name: str) -> Any:
        if name not in _MOVED[self.__name__]:
            raise AttributeError(f"module {self.__name__!r} has no attribute {name!r}")
        return _find(_MOVED[self.__name__][name])


def add_old_modules() -> None:
    """Make the modules that old pickles name importable."""
    sys.modules.update({name: _OldModule(name) for name in _MOVED})


def _find(path: str) -> Any:
    module, _, name = path.partition(":")
    return getattr(import_module(module), name)


def _old_programs(manifest: Any, *values: Any) -> Any:
    """The releases passed their arguments by position, and the earlier ones passed fewer."""
    names = ("files", "weights", "cache", "plain", "evaluates", "screened", "signed")
    arguments = {"plain": False, "evaluates": False, "screened": False, "signed": True, **dict(zip(names, values))}
    # Unpickling did not validate the manifest, and the first release had dicts in the place of some records.
    return rebuild("programs", {"manifest": manifest.model_dump(warnings=False), **arguments})
