"""What an artifact from someone else may ask for, unless it is loaded with `trust`.

Without its native code, an artifact is data. But that data names operators and classes, sets options, and is handed to
code generators and to transformers. Each is limited here to what cannot reach files, the network or other code.
"""

from __future__ import annotations

import enum
import json
import re
import sys
from collections.abc import Mapping
from typing import Any, Callable

from hal.contract.options import Options, literal_choices
from hal.errors import ArtifactError
from hal.frontend.constants import imported
from hal.store.layouts import plain_class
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
_LOADS_CODE = re.compile(r"__.*__|auto_map|custom_pipelines|custom_generate|trust_remote_code|.*attn_implementation.*")
_HOLDS_A_PATH = re.compile(r".*(_file|_dir|_path)")


def screened(bundle: Bundle) -> Bundle:
    """The bundle, without what could load or inject code. Raises for what cannot be left out."""
    manifest, model, files = bundle.manifest, bundle.manifest.model, dict(bundle.files)
    for name in filter(_ENDS_A_LITERAL.search, (model.name, *model.tensors)):
        raise untrusted(f"has the name {name!r:.100}, which could be taken as code")
    for name in {record.graph for record in (*manifest.variants, *manifest.ladders) if record.graph}:
        from hal.graph.stored.serializing import with_strings

        files[name] = with_strings(files[name], lambda text: _ENDS_A_LITERAL.sub("`", text))
        _check_graph(files[name], bundle)
    for path, name in model.processor.items():
        files[name] = edit_processor_file(path, files[name], _without_code)
    changes: dict[str, Any] = {}
    if model.config and (model.config.transformers or model.generation):
        changes["config"] = model.config.model_copy(update={"data": _without_code(model.config.data)})
    if model.generation:
        settings = _without_code(model.generation.settings)
        changes["generation"] = model.generation.model_copy(update={"settings": settings})
    manifest = manifest.model_copy(update={"model": model.model_copy(update=changes)})
    return bundle._replace(manifest=manifest, files=files)


def allows_setting(name: str, value: Any) -> bool:
    """Whether a field of the saved config applies. The others write files, or switch verification off."""
    if name in ("rtol", "atol"):
        return isinstance(value, (int, float)) and value <= _LOOSEST_TOLERANCE
    return name in _SETTINGS


def allows_option(options: type[Options], name: str, value: Any) -> bool:
    """Numbers, switches and fixed choices apply. Free text and tables could name a library, a command or a path."""
    if isinstance(value, list):
        return all(allows_option(options, name, each) for each in value)
    if isinstance(value, str):
        return name in options.model_fields and value in literal_choices(options.model_fields[name].annotation)
    return not isinstance(value, dict) or not value


def data_class(name: str) -> type | None:
    """Like `imported`, for a class whose instance the artifact fills: only one that is not active by itself."""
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
    return cls if any(base.__module__ == "transformers.cache_utils" for base in cls.__mro__) else None


def edit_processor_file(path: str, content: bytes, edit: Callable[[Any], Any]) -> bytes:
    """Apply `edit` to the data of a processor's settings. Its other files, such as a vocabulary, stay as they are."""
    if not path.endswith("config.json"):
        return content
    data = json.loads(content)
    return content if (edited := edit(data)) == data else json.dumps(edited, indent=2).encode()


def without_entries(data: Any, unwanted: Callable[[str, Any], object]) -> Any:
    """JSON data without some of its keys, at any depth."""
    if isinstance(data, list):
        return [without_entries(each, unwanted) for each in data]
    if not isinstance(data, dict):
        return data
    return {key: without_entries(value, unwanted) for key, value in data.items() if not unwanted(key, value)}


def names_path(key: str, value: Any) -> bool:
    """Whether a setting of transformers points at a file or a folder outside the artifact."""
    return bool(_HOLDS_A_PATH.fullmatch(key) and isinstance(value, str) and re.search(r"^[/~.]|\\|/.*/|\.\.", value))


def untrusted(problem: str) -> ArtifactError:
    """The error for what only a trusted artifact may do."""
    return ArtifactError(f"the artifact is {NOT_OWN}, and {problem}", code="untrusted", help=PASS_TRUST)


def _without_code(settings: Any) -> Any:
    """transformers' settings, without those that make it fetch kernels or code, or open other files."""

    def unwanted(key: str, value: Any) -> object:
        is_kernel = "implementation" in key and "/" in str(value)
        return _LOADS_CODE.fullmatch(key) or is_kernel or names_path(key, value)

    return without_entries(settings, unwanted)


def _check_graph(text: bytes, bundle: Bundle) -> None:
    from hal.graph.stored.inspecting import unsafe_operators, weight_names

    for operator in unsafe_operators(text):
        raise untrusted(f"its graph calls {operator}, which may do more than compute")
    for name in weight_names(text) - bundle.manifest.model.tensors.keys():
        raise ValueError(f"a graph reads {name!r:.100}, which is not among its tensors")
