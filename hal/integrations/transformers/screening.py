"""Cleaning transformers' settings in an artifact: its config, its generation config and its processor's files."""

from __future__ import annotations

import json
import re
from typing import Any, Callable

from hal.store.manifest import Bundle, add_file

_LOADS_CODE = re.compile(r"__.*__|auto_map|custom_pipelines|custom_generate|trust_remote_code|.*attn_implementation.*")
_HOLDS_A_PATH = re.compile(r".*(_file|_dir|_path)")

IsUnwanted = Callable[[str, Any], bool]


def without_code(bundle: Bundle) -> Bundle:
    """For loading without trust: drop the settings that make transformers fetch kernels or code, or open files."""

    def loads_code(key: str, value: Any) -> bool:
        is_kernel = "implementation" in key and "/" in str(value)
        return bool(_LOADS_CODE.fullmatch(key)) or is_kernel or _is_path(key, value)

    model = bundle.manifest.model
    reads_config = model.generation or (model.config and model.config.transformers)
    return _cleaned(bundle, model.processor, loads_code, loads_code if reads_config else lambda key, value: False)


def without_paths(bundle: Bundle) -> Bundle:
    """For saving: drop transformers' notes of where the model was loaded from."""

    def is_local(key: str, value: Any) -> bool:
        return _is_origin(key, value) or _is_path(key, value)

    model = bundle.manifest.model
    # transformers copies a custom tokenizer's source, which hal never runs.
    processor = {path: name for path, name in model.processor.items() if not path.endswith(".py")}
    # In a config of the user's own class, a path may be a setting that their code reads.
    return _cleaned(bundle, processor, is_local, is_local if model.config and model.config.transformers else _is_origin)


def _cleaned(bundle: Bundle, processor: dict[str, str], in_settings: IsUnwanted, in_config: IsUnwanted) -> Bundle:
    """The bundle with only these files of its processor, and without the unwanted keys."""
    model = bundle.manifest.model
    files = {name: content for name, content in bundle.files.items() if name not in model.processor.values()}
    changes: dict[str, Any] = {"processor": {}}
    for path, name in processor.items():
        content = bundle.files[name]
        if path.endswith("config.json"):  # The other files, such as a vocabulary, hold no settings.
            settings = json.loads(content)
            kept = _without_keys(settings, in_settings)
            content = content if kept == settings else json.dumps(kept, indent=2).encode()
        changes["processor"][path] = add_file(files, "processor", content)
    if model.config:
        changes["config"] = model.config.model_copy(update={"data": _without_keys(model.config.data, in_config)})
    if model.generation:
        settings = _without_keys(model.generation.settings, in_settings)
        changes["generation"] = model.generation.model_copy(update={"settings": settings})
    manifest = bundle.manifest.model_copy(update={"model": model.model_copy(update=changes)})
    return bundle._replace(manifest=manifest, files=files)


def _without_keys(data: Any, is_unwanted: IsUnwanted) -> Any:
    """JSON data without the unwanted keys, at any depth."""
    if isinstance(data, list):
        return [_without_keys(each, is_unwanted) for each in data]
    if not isinstance(data, dict):
        return data
    return {key: _without_keys(value, is_unwanted) for key, value in data.items() if not is_unwanted(key, value)}


def _is_path(key: str, value: Any) -> bool:
    """Whether a setting points at a file or a folder outside the artifact."""
    return bool(_HOLDS_A_PATH.fullmatch(key) and isinstance(value, str) and re.search(r"^[/~.]|\\|/.*/|\.\.", value))


def _is_origin(key: str, value: Any) -> bool:
    """transformers and diffusers note a checkpoint's folder under these keys."""
    return key in ("name_or_path", "_name_or_path") and isinstance(value, str)
