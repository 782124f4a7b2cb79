"""The on-disk cache. An entry is one zip file, renamed into place, so no process sees a partial entry."""

from __future__ import annotations

import contextlib
import functools
import hashlib
import json
import logging
import os
import re
import stat
import tempfile
import time
import warnings
import zipfile
from dataclasses import dataclass
from pathlib import Path
from typing import Iterator, Mapping

from hal.errors import ArtifactError, ConfigError, HalWarning, summarize
from hal.store.signing import cache_root, is_private, is_signed, key_file, sign

log = logging.getLogger("hal.cache")

DEFAULT_MEGABYTES = 2048
_PARTS, _SIGNATURE = "key.json", "key.signature"
_ENTRY = re.compile(r"[0-9a-f]{8}-[0-9a-f]{64}\.zip(\.\w+\.partial)?")
_MARKER = ".hal-cache"
"""Marks a folder that hal gave to an SDK, and lists the files that were in it then."""
_ENTRIES, _BACKENDS = "entries", "backends"
_ABANDONED_SECONDS = 3600


@dataclass(frozen=True)
class Key:
    """All that an entry depends on, by name. Entries of one `subject` are compared to explain a miss."""

    subject: str
    parts: Mapping[str, str]

    @property
    def path(self) -> Path:
        """The entry's file."""
        name = digest(json.dumps(self.parts, sort_keys=True))
        return cache_root() / _ENTRIES / f"{digest(self.subject)[:8]}-{name}.zip"


@dataclass(frozen=True)
class Usage:
    """What the cache holds."""

    path: str
    entries: int
    bytes: int
    limit_bytes: int

    def __str__(self) -> str:
        return f"{self.entries} {'entry' if self.entries == 1 else 'entries'}, {self.bytes / 2**20:,.1f} MB"


def cache_folder(backend: str) -> Path:
    """A private folder for an SDK's own cache. What the SDK puts there counts towards hal's limit, and is cleared."""
    _prune()
    folder = cache_root() / _BACKENDS / backend
    try:
        folder.mkdir(mode=0o700, parents=True, exist_ok=True)
        if not _is_own_folder(folder):
            raise PermissionError(f"other users can write to {folder}")
        with contextlib.suppress(FileExistsError), (folder / _MARKER).open("x") as marker:
            json.dump([str(file.relative_to(folder)) for file in _walk(folder)], marker)
    except OSError as error:
        _warn_unwritable(error)
        return Path(_temporary_folder().name, backend)
    return folder


def fetch(key: Key) -> dict[str, bytes] | None:
    """An entry's files; or None, with the reason in the log. Entries hold code, so only this user's are used."""
    try:
        with zipfile.ZipFile(key.path) as archive:
            files = {name: archive.read(name) for name in archive.namelist()}
        del files[_PARTS]
        signature = files.pop(_SIGNATURE).decode()
        if not is_signed(_signed_text(key, files), signature):
            raise ValueError("it was altered, or this user did not make it")
    except (FileNotFoundError, NotADirectoryError):
        if log.isEnabledFor(logging.INFO):
            log.info("cache miss for %s: %s", key.subject, _explain_miss(key))
        return None
    except Exception as error:
        discard(key, error)
        return None
    with contextlib.suppress(OSError):
        os.utime(key.path)
    log.info("cache hit for %s", key.subject)
    return files


def discard(key: Key, why: Exception) -> None:
    """Remove an entry that cannot be used."""
    log.warning("the cache's entry for %s cannot be used, and is rebuilt: %s", key.subject, summarize(why))
    _remove(key.path)


def keep(key: Key, files: Mapping[str, bytes]) -> None:
    """Store an entry. A failure to write is only a warning."""
    partial = None
    try:
        cache_root().mkdir(parents=True, exist_ok=True)
        key.path.parent.mkdir(mode=0o700, exist_ok=True)
        if (signature := sign(_signed_text(key, files))) is None:
            raise PermissionError(f"there is no private key to sign entries with, in {key_file()} or in the cache")
        descriptor, partial = tempfile.mkstemp(".partial", f"{key.path.name}.", key.path.parent)
        with open(descriptor, "wb") as stream, zipfile.ZipFile(stream, "w") as archive:
            archive.writestr(_PARTS, json.dumps({"parts": key.parts}))
            archive.writestr(_SIGNATURE, signature)
            for name, content in files.items():
                archive.writestr(name, content)
        os.replace(partial, key.path)
    except OSError as error:
        _warn_unwritable(error)
    finally:
        if partial is not None:
            _remove(Path(partial))
    _prune()


def usage() -> Usage:
    """The number and size of the entries."""
    files = _files()
    entries = sum(path.suffix != ".partial" for path in files)
    return Usage(str(cache_root()), entries, sum(status.st_size for status in files.values()), _limit())


def clear() -> Usage:
    """Remove every entry, and nothing else in the folder. Returns the usage before."""
    before = usage()
    for path in _files():
        try:
            path.unlink(missing_ok=True)
        except OSError as error:
            message = f"{path} cannot be removed: {error.strerror}"
            raise ArtifactError(message, help="check the folder's permissions") from error
    return before


def _explain_miss(key: Key) -> str:
    differences = []
    for path in key.path.parent.glob(f"{key.path.name[:8]}-*.zip"):
        with contextlib.suppress(Exception), zipfile.ZipFile(path) as archive:
            known = json.loads(archive.read(_PARTS))["parts"]
            changed = [name for name, part in key.parts.items() if part != known.get(name)]
            differences.append([f"{name} is {key.parts[name]}, not {known.get(name)}" for name in changed])
    nearest = min(differences, key=len, default=None)
    return "it has no entry" if nearest is None else f"beside the nearest entry, {'; '.join(nearest)}"


def _signed_text(key: Key, files: Mapping[str, bytes]) -> str:
    digests = {name: hashlib.sha256(content).hexdigest() for name, content in files.items()}
    return "cache entry " + json.dumps([key.parts, digests], sort_keys=True)


def _warn_unwritable(error: OSError) -> None:
    message = f"the cache in {cache_root()} cannot be written: {error.strerror or error}"
    help = "point HAL_CACHE_DIR at a writable folder of your own with free space, or set cache=False"
    warnings.warn(HalWarning(message, code="cache", help=help), stacklevel=3)


@functools.lru_cache(maxsize=None)
def _temporary_folder() -> tempfile.TemporaryDirectory[str]:
    """A folder for SDKs' caches when the usual one is unusable. It is removed when the process ends."""
    return tempfile.TemporaryDirectory(prefix="hal-cache-")


def _is_own_folder(folder: Path) -> bool:
    """Whether only this user can put files there. A link does not count, since its mode lets everyone write."""
    return is_private(folder.lstat(), stat.S_IWGRP | stat.S_IWOTH)


def _walk(folder: Path) -> Iterator[Path]:
    return (Path(parent, name) for parent, _, names in os.walk(folder) for name in names)


def _sdk_files() -> Iterator[Path]:
    """The files in the folders that `cache_folder` has marked, except those that were there before."""
    for marker in (cache_root() / _BACKENDS).glob(f"*/{_MARKER}"):
        with contextlib.suppress(OSError, ValueError):
            if _is_own_folder(marker.parent):
                earlier = {marker, *(marker.parent / name for name in json.loads(marker.read_bytes()))}
                yield from (file for file in _walk(marker.parent) if file not in earlier)


def _files() -> dict[Path, os.stat_result]:
    """The files that hal or an SDK wrote. The cache's folder may hold a user's own files too."""
    found = {}
    entries = [path for path in _walk(cache_root() / _ENTRIES) if _ENTRY.fullmatch(path.name)]
    for path in (*entries, *_sdk_files()):
        with contextlib.suppress(OSError):  # Another process may have just removed it.
            found[path] = path.lstat()
    return found


def _prune() -> None:
    """Keep the most recently used files that fit, and drop what killed processes left."""
    budget, now = _limit(), time.time()
    for path, status in sorted(_files().items(), key=lambda item: -item[1].st_mtime):
        if path.suffix == ".partial":
            if now - status.st_mtime > _ABANDONED_SECONDS:
                _remove(path)
        elif status.st_size > budget:
            _remove(path)
        else:
            budget -= status.st_size


def _limit() -> int:
    text = os.environ.get("HAL_CACHE_MAX_MB") or str(DEFAULT_MEGABYTES)
    with contextlib.suppress(ValueError, OverflowError):
        if float(text) >= 0:
            return int(float(text) * 2**20)
    raise ConfigError(
        f"HAL_CACHE_MAX_MB={text!r} is not a number of megabytes",
        code="invalid-value",
        help="correct or unset the environment variable",
    )


def _remove(path: Path) -> None:
    with contextlib.suppress(OSError):
        path.unlink()


def digest(text: str) -> str:
    """The SHA-256 of a text, to keep a long part of a key short."""
    return hashlib.sha256(text.encode(errors="replace")).hexdigest()
