"""Getting an executable: from saved files, from the cache, or else from the backend's compiler."""

from __future__ import annotations

import functools
import hashlib
import json
import logging
import os
import sys
from contextlib import ExitStack
from pathlib import Path
from typing import Mapping

import hal
from hal.contract.executable import Executable
from hal.contract.request import Request
from hal.errors import ArtifactError, CompileError, HalError, UnavailableError, UnsupportedOperatorError
from hal.frontend.tensors import spec_of
from hal.registry.calls import Plugin
from hal.runtime.residency import for_backend
from hal.stages import stage
from hal.store import cache

log = logging.getLogger("hal.cache")


def build(plugin: Plugin, request: Request, unsupported: HalError | None) -> tuple[Executable, bool]:
    """The executable, in pieces if some operators are `unsupported`; and whether it all came from the cache."""
    hits = []

    def build_one(request: Request) -> Executable:
        executable, hit = _cached(plugin, request)
        hits.append(hit)
        return executable

    if not isinstance(unsupported, UnsupportedOperatorError):
        return build_one(request), hits[0]
    from hal.graph.pieces.fallback import compile_partitioned

    with plugin.translating("partition", CompileError):
        return compile_partitioned(request, unsupported, build_one), bool(hits) and all(hits)


def anticipate(plugin: Plugin, request: Request, cleanup: ExitStack) -> None:
    """Tell the backend of a request that is to come, unless the cache has it."""
    request = for_backend(request, plugin.backend)
    key = _key(plugin, request)
    if key is None or not os.path.exists(key.path):
        plugin.anticipate(request, cleanup)


def restore(plugin: Plugin, request: Request, files: Mapping[str, bytes], in_pieces: bool) -> Executable:
    """The executable from what `save` gave."""
    if not in_pieces:
        return plugin.load(request, files)
    from hal.graph.pieces.fallback import load_partitioned

    return load_partitioned(request, files, plugin.load)


def _cached(plugin: Plugin, request: Request) -> tuple[Executable, bool]:
    key = _key(plugin, request)
    if key is None:
        return plugin.compile(request), False
    with stage("cache"):
        files = cache.fetch(key)
        try:
            if files is not None:
                return plugin.load(request, files), True
        except UnavailableError:
            raise
        except HalError as error:
            cache.discard(key, error)
    executable = plugin.compile(request)
    with stage("cache"):
        files = plugin.save(executable)
        if files:
            cache.keep(key, files)
    return executable, False


def _key(plugin: Plugin, request: Request) -> cache.Key | None:
    if not request.config.cache or not plugin.caches_by_graph:
        return None
    try:
        with plugin.translating("compile", CompileError):
            fingerprint = request.graph().stored.fingerprint
    except ArtifactError as error:
        log.info("the cache is not used: %s", error.message)
        return None
    toolchain = plugin.toolchain(request)
    settings = {name: getattr(request.config, name) for name in ("precision", "quantize")}
    settings.update(route=request.route, **request.options.model_dump())
    parts = {
        "graph": fingerprint,
        "signature": ", ".join(map(spec_of, request.inputs or ())),
        "options": json.dumps(settings, sort_keys=True, default=repr),
        "the carried state": str(request.carried),
        "the use": f"lent weights: {request.lends_weights}, seldom: {request.runs_seldom}",
        "target": toolchain.target,
        **{f"the version of {tool}": version for tool, version in toolchain.versions.items()},
        "the source of hal and the plugin": _source_stamp(hal.__name__) + _source_stamp(plugin.package),
    }
    return cache.Key(f"{type(request.model).__name__} on {plugin.backend.name}", parts)


@functools.lru_cache(maxsize=None)
def _source_stamp(package: str) -> str:
    """A hash of a package's source: in an editable install, the code changes while the version does not."""
    module = sys.modules.get(package)
    files = [file for folder in getattr(module, "__path__", ()) for file in sorted(Path(folder).rglob("*.py"))]
    digest = hashlib.sha256()
    for file in files or [Path(getattr(module, "__file__", None) or "")]:
        digest.update(file.read_bytes() if file.is_file() else b"")
    return digest.hexdigest()[:12]
