"""What an artifact from someone else may ask for, unless it is loaded with `trust`.

Without its native code, an artifact is data. But that data names operators and classes, sets options, and is handed to
compilers and to the model's library. Each is limited here to what cannot reach files, the network or other code.
"""

from __future__ import annotations

import enum
import re
import sys
from collections.abc import Mapping
from typing import Any

from hal.contract.options import Options, literal_choices
from hal.errors import ArtifactError
from hal.frontend.constants import imported
from hal.frontend.library import model_library
from hal.store.encoding import plain_class
from hal.store.manifest import Bundle

NOT_OWN = "unsigned or another user's"
PASS_TRUST = "pass trust=True (--trust) if you trust its source"

_SETTINGS = (
    *("backend", "device", "target", "route", "precision", "quantize", "fallback", "buckets", "dynamic"),
    *("recompile", "max_variants", "cache_length", "timeout", "options"),
)
_LOOSEST_TOLERANCE = 0.1
# torch.fx and Inductor paste names and messages into string literals of Python and C++, without escaping them.
_ENDS_A_LITERAL = re.compile(r"""["'\\{}\x00-\x1f]""")


def screened(bundle: Bundle) -> Bundle:
    """The bundle without the text and settings that could load or inject code. Raises for an unsafe name or graph."""
    model, files = bundle.manifest.model, dict(bundle.files)
    for name in filter(_ENDS_A_LITERAL.search, (model.name, *model.tensors)):
        raise _untrusted(f"has the name {name!r:.100}, which could be taken as code")
    for name in bundle.manifest.graph_files():
        from hal.graph.stored.restored import unsafe_operators, weight_names
        from hal.graph.stored.serializing import with_strings

        files[name] = with_strings(files[name], lambda text: _ENDS_A_LITERAL.sub("`", text))
        for operator in unsafe_operators(files[name]):
            raise _untrusted(f"its graph calls {operator}, which may do more than compute")
        for weight in weight_names(files[name]) - model.tensors.keys():
            raise ValueError(f"a graph reads {weight!r:.100}, which is not among its tensors")
    return model_library().screened(bundle._replace(files=files))


def allows_setting(name: str, value: Any) -> bool:
    """Whether a field of the saved config applies. The others write files, or switch verification off."""
    if name in ("rtol", "atol"):
        return isinstance(value, (int, float)) and value <= _LOOSEST_TOLERANCE
    return name in _SETTINGS


def allows_option(options: type[Options], name: str, value: Any) -> bool:
    """Whether a saved option applies: numbers, switches and fixed choices do.

    Free text and tables could name a library, a command or a path.
    """
    if isinstance(value, list):
        return all(allows_option(options, name, each) for each in value)
    if isinstance(value, str):
        return name in options.model_fields and value in literal_choices(options.model_fields[name].annotation)
    return not isinstance(value, dict) or not value


def data_class(name: str) -> type | None:
    """Like `imported`, for a class whose instance the artifact fills: None if an instance could run code."""
    cls = imported(name)
    if cls is None or plain_class(name) or issubclass(cls, enum.Enum):
        return cls
    hooks = {"__call__", "__del__"} | (set() if issubclass(cls, Mapping) else {"__getattr__"})
    is_active = any(hooks & vars(base).keys() for base in cls.__mro__)
    is_standard = cls.__module__.partition(".")[0] in getattr(sys, "stdlib_module_names", ())
    return None if is_active or is_standard else cls


def constant_class(name: str) -> type | None:
    """Like `imported`, for a class that is itself a value in a result, where other code may call it."""
    cls = imported(name)
    if cls is None or plain_class(name) or issubclass(cls, enum.Enum) or cls in (bool, int, float, str, set):
        return cls
    return cls if model_library().is_safe_class(cls) else None


def _untrusted(problem: str) -> ArtifactError:
    """The error for what only a trusted artifact may do."""
    return ArtifactError(f"the artifact is {NOT_OWN}, and {problem}", code="untrusted", help=PASS_TRUST)
