"""The on-disk cache. An entry is one zip file, renamed into place, so no process ever sees half of one."""

from __future__ import annotations

import contextlib
import glob
import hashlib
import json
import logging
import os
import tempfile
import time
import warnings
import zipfile
from dataclasses import dataclass
from pathlib import Path
from typing import Mapping

import platformdirs

from hal.errors import ArtifactError, ConfigError, HalWarning, summarize

log = logging.getLogger("hal.cache")

DEFAULT_MEGABYTES = 2048
_PARTS = "key.json"
_OWN, _BACKENDS = "entries", "backends"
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
        return root() / _OWN / f"{digest(self.subject)[:8]}-{name}.zip"


@dataclass(frozen=True)
class Usage:
    """What the cache holds."""

    path: str
    entries: int
    bytes: int
    limit_bytes: int

    def __str__(self) -> str:
        return f"{self.entries} {'entry' if self.entries == 1 else 'entries'}, {self.bytes / 2**20:,.1f} MB"


def root() -> Path:
    """The cache's folder."""
    return Path(os.path.expanduser(os.environ.get("HAL_CACHE_DIR") or platformdirs.user_cache_dir("hal")))


def cache_folder(backend: str) -> Path:
    """A folder for an SDK's own cache. Its files count towards hal's limit, and `hal cache clear` removes them."""
    _prune()
    return root() / _BACKENDS / backend


def fetch(key: Key) -> dict[str, bytes] | None:
    """An entry's files; or None, with the reason in the log."""
    try:
        with zipfile.ZipFile(key.path) as archive:
            files = {name: archive.read(name) for name in archive.namelist()}
        if json.loads(files.pop(_PARTS)) != {"parts": key.parts, "files": sorted(files)}:
            raise ValueError("it is not the entry that its name says")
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
    """Store an entry. A disk that refuses it is a warning."""
    partial = None
    try:
        root().mkdir(parents=True, exist_ok=True)
        key.path.parent.mkdir(mode=0o700, exist_ok=True)  # Entries hold code that hal runs.
        descriptor, partial = tempfile.mkstemp(".partial", dir=key.path.parent)
        with open(descriptor, "wb") as stream, zipfile.ZipFile(stream, "w") as archive:
            archive.writestr(_PARTS, json.dumps({"parts": key.parts, "files": sorted(files)}))
            for name, content in files.items():
                archive.writestr(name, content)
        os.replace(partial, key.path)
    except OSError as error:
        message = f"the cache in {root()} cannot be written: {error.strerror or error}"
        help = "point HAL_CACHE_DIR at a writable folder with free space, or set cache=False"
        warnings.warn(HalWarning(message, code="cache", help=help), stacklevel=2)
    finally:
        if partial is not None:
            _remove(Path(partial))
    _prune()


def usage() -> Usage:
    """The number and size of the entries."""
    files = _files()
    entries = sum(path.suffix != ".partial" for path in files)
    return Usage(str(root()), entries, sum(status.st_size for status in files.values()), _limit())


def clear() -> Usage:
    """Remove every entry, and nothing else in the folder. Returns what there was."""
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


def _files() -> dict[Path, os.stat_result]:
    found = {}
    own = [Path(name) for end in ("zip", "partial") for name in glob.glob(f"{glob.escape(str(root() / _OWN))}/*.{end}")]
    theirs = [Path(folder, name) for folder, _, names in os.walk(root() / _BACKENDS) for name in names]
    for path in own + theirs:
        with contextlib.suppress(OSError):  # Another process may have just removed it.
            found[path] = path.lstat()
    return found


def _prune() -> None:
    """Keep the most recently used files that fit, and drop what killed processes left."""
    room, now = _limit(), time.time()
    for path, status in sorted(_files().items(), key=lambda item: -item[1].st_mtime):
        if path.suffix == ".partial":
            if now - status.st_mtime > _ABANDONED_SECONDS:
                _remove(path)
        elif status.st_size > room:
            _remove(path)
        else:
            room -= status.st_size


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
    """A fixed-length stand-in for a long part."""
    return hashlib.sha256(text.encode(errors="replace")).hexdigest()
