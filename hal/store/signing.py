"""A secret key for each user, by which hal recognises the artifacts and cache entries that this user made."""

from __future__ import annotations

import contextlib
import hmac
import logging
import os
import re
import secrets
import stat
import sys
import tempfile
from pathlib import Path

import platformdirs

log = logging.getLogger("hal")

_KEY_BYTES = 32


def cache_root() -> Path:
    """The cache's folder, which also holds the key if the home is read-only."""
    return Path(os.path.expanduser(os.environ.get("HAL_CACHE_DIR") or platformdirs.user_cache_dir("hal")))


def is_private(status: os.stat_result, forbidden: int) -> bool:
    """Whether this user owns the file, and its mode has none of the `forbidden` bits. Windows reports neither."""
    return sys.platform == "win32" or (status.st_uid == os.geteuid() and not status.st_mode & forbidden)


def key_file() -> Path:
    """Where the user's key is, or will be made."""
    return Path(os.path.expanduser(os.environ.get("HAL_KEY_FILE") or Path(platformdirs.user_data_dir("hal"), "key")))


def sign(message: str) -> str | None:
    """An HMAC of the message, with a key that is made on first use. None if no private key can be kept."""
    key = _find_key(create=True)
    return None if key is None else _hmac(key, message)


def is_signed(message: str, signature: object) -> bool:
    """Whether `sign` gave this user the signature for the message. It creates no key."""
    if not (isinstance(signature, str) and signature.isascii()) or (key := _find_key(create=False)) is None:
        return False
    return hmac.compare_digest(_hmac(key, message), signature)


def _find_key(create: bool) -> bytes | None:
    """With a read-only home the key is kept in the cache's folder, since the cache would otherwise never hit."""
    for file in (key_file(), cache_root() / "hal.key"):
        try:
            if create and not os.path.lexists(file):
                _create_key(file)
            return _read_key(file)
        except ValueError as error:
            log.warning("the key in %s is not used: %s", file, error)
        except OSError as error:
            log.info("there is no key in %s: %s", file, error)
    return None


def _create_key(file: Path) -> None:
    """A hard link is atomic and replaces nothing, so processes that race all get the first key that was made."""
    file.parent.mkdir(mode=0o700, parents=True, exist_ok=True)
    with tempfile.NamedTemporaryFile(prefix=f".{file.name}.", dir=file.parent) as stream:
        stream.write(secrets.token_hex(_KEY_BYTES).encode())
        stream.flush()
        os.fsync(stream.fileno())
        with contextlib.suppress(FileExistsError):
            os.link(stream.name, file)


def _read_key(file: Path) -> bytes:
    # In a shared folder, another user could link to a private file whose content they know.
    if not is_private(file.lstat(), 0) or not file.is_file():
        raise ValueError("it must be a file that this user owns")
    with file.open("rb") as stream:
        if not is_private(os.fstat(stream.fileno()), stat.S_IRWXG | stat.S_IRWXO):
            raise ValueError("other users have access to it; set its mode to 0600")
        key = stream.read(4 * _KEY_BYTES).strip()
    if not re.fullmatch(b"[0-9a-f]{%d}" % (2 * _KEY_BYTES), key):
        raise ValueError("it is damaged; remove it, and hal makes a new one")
    return key


def _hmac(key: bytes, message: str) -> str:
    return hmac.new(key, message.encode(), "sha256").hexdigest()
