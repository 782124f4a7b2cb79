"""An artifact's folder: written atomically, and fully checked before it is used."""

from __future__ import annotations

import contextlib
import glob
import hashlib
import json
import os
import re
import shutil
import stat
import sys
import tempfile
from pathlib import Path
from typing import Any, Iterator

from filelock import FileLock
from safetensors import SafetensorError
from safetensors.torch import save_file

from hal.errors import ArtifactError, summarize
from hal.store.manifest import FORMAT, VERSION, Bundle, Manifest, checksum, signed_text
from hal.store.signing import is_signed, sign
from hal.store.weights import read_weights

MANIFEST = "manifest.json"
MAX_MANIFEST_BYTES = 64 * 2**20
_FILE_NAME = r"[0-9a-f]{16}-\w[\w.-]*"
_OWN_NAME = r"[0-9a-f]{16}-(weights\.safetensors|program\.graph)"
# What a killed save leaves in a folder beside whole files, and what a new volume has.
_LEFTOVERS = r"\..*\.(partial|lock)|lost\+found"
_AGAIN = "copy it again from its source, or compile and save the model again"


def check_destination(path: Path) -> None:
    """Raise unless `path` is free, an empty folder, or an artifact, even a damaged one."""
    with _writing(path):
        if not path.resolve().parent.is_dir():
            raise ArtifactError(f"{path} cannot be written: there is no folder {path.parent}", help="make it first")
        if path.exists() and not (path.is_dir() and _is_replaceable(path)):
            raise ArtifactError(
                f"{path} exists and is not an artifact, so hal will not replace it",
                help="remove it, or use another path",
            )


def write(bundle: Bundle, path: Path) -> None:
    """Write an artifact. Files are named by content and the manifest moves last, so an old one stays valid."""
    check_destination(path)
    path = path.resolve()
    with _writing(path):
        if not path.exists():
            with _staged(bundle, path, path.parent) as staged:
                if not path.exists():  # Another save may have made it meanwhile.
                    staged.rename(path)
                    return
        # It may be a mounted volume, into which nothing can be renamed from outside.
        with _staged(bundle, path, path) as staged:
            old, names = _old_files(path), sorted(os.listdir(staged), key=MANIFEST.__eq__)
            _keep_access(old, [staged / name for name in names])
            for name in names:
                (staged / name).replace(path / name)
            for file in old:
                if file.name not in names:
                    file.unlink()


def _old_files(path: Path) -> list[Path]:
    """The files in the folder that an earlier save wrote."""
    listed = _read_manifest(path).get("files") if is_artifact(path) else None

    def is_old(file: Path) -> bool:
        is_listed = isinstance(listed, dict) and file.name in listed and re.fullmatch(_FILE_NAME, file.name)
        return bool(is_listed or file.name == MANIFEST or re.fullmatch(_OWN_NAME, file.name) or _is_own(file))

    return list(filter(is_old, path.iterdir()))


def _keep_access(old: list[Path], new: list[Path]) -> None:
    """Give the new files the group and the permissions of the most private old file."""
    statuses = [file.stat() for file in old if file.is_file()]
    if statuses:
        strictest = min(statuses, key=lambda status: status.st_mode & (stat.S_IRWXG | stat.S_IRWXO))
        for file in new:
            copy_access(strictest, file)


def copy_access(old: os.stat_result, file: Path) -> None:
    """Give a file the group and the mode of the one that it replaces. No other group gets that group's access."""
    mode = stat.S_IMODE(old.st_mode) & 0o777
    if sys.platform != "win32" and file.stat().st_gid != old.st_gid:
        try:
            os.chown(file, -1, old.st_gid)
        except OSError:
            mode &= ~stat.S_IRWXG
    with contextlib.suppress(PermissionError):  # Some mounted volumes have one mode for all files.
        file.chmod(mode)


@contextlib.contextmanager
def _staged(bundle: Bundle, path: Path, home: Path) -> Iterator[Path]:
    """Write the artifact into a temporary folder in `home`, and hold a lock while the caller moves it."""
    prefix = f".{path.name[:100]}."
    with _locked(home / f"{prefix}lock"):
        _remove_abandoned(home, prefix)
        if home == path:  # A first save that was killed has left its files beside the folder.
            with contextlib.suppress(OSError), _locked(path.parent / f"{prefix}lock", timeout=0):
                _remove_abandoned(path.parent, prefix)
        with tempfile.TemporaryDirectory(".partial", prefix, home) as scratch:
            Path(scratch, "artifact").mkdir()
            _fill(Path(scratch, "artifact"), bundle)
            yield Path(scratch, "artifact")


def _remove_abandoned(folder: Path, prefix: str) -> None:
    for abandoned in folder.glob(f"{glob.escape(prefix)}{'[!.]' * 8}.partial"):
        shutil.rmtree(abandoned, ignore_errors=True)


def read(path: Path) -> Bundle:
    """Read an artifact, and verify every checksum. It takes no lock, so a read-only folder will do."""
    if not path.is_dir():
        problem = "is a file, and an artifact is a folder" if path.exists() else "does not exist"
        raise ArtifactError(f"{path} {problem}", help="name a folder made by save() or `hal compile -o`")
    with reading(path):
        while True:
            document = _read_manifest(path)
            try:
                return _read_files(path, document)
            except (ArtifactError, OSError):
                if _read_manifest(path) == document:  # Otherwise a save has just replaced the artifact: try again.
                    raise


def _read_files(path: Path, document: dict[str, Any]) -> Bundle:
    if document["version"] > VERSION:
        raise ArtifactError(
            f"{path} has version {document['version']} of the format, and this hal reads up to {VERSION}",
            code="artifact-version",
            help="upgrade hal",
        )
    for name in document["files"]:
        _inside(path, name)
    if document["checksum"] != checksum(document):
        raise _damaged(path, f"{MANIFEST} was altered")
    manifest = Manifest.model_validate(
        {name: document[name] for name in Manifest.model_fields.keys() & document.keys()}
    )
    weights = document["weights"]
    if weights not in document["files"]:
        raise _damaged(path, "its weights are not among its files")
    # Each file is read once, so that what is checked is what is used.
    files = {name: (path / name).read_bytes() for name in document["files"] if name != weights}
    digests = {name: hashlib.sha256(content).hexdigest() for name, content in files.items()}
    try:
        tensors, digests[weights] = read_weights(path / weights)
    except (ValueError, LookupError, TypeError, AttributeError) as error:
        raise _damaged(path, f"{weights} was truncated or altered") from error
    for name, digest in digests.items():
        if digest != document["files"][name]:
            raise _damaged(path, f"{name} was truncated or altered")
    return Bundle(manifest, files, tensors, is_signed(signed_text(document), document.get("signature")))


@contextlib.contextmanager
def reading(path: object) -> Iterator[None]:
    """Whatever a malformed artifact makes its reader raise becomes an `ArtifactError`."""
    try:
        yield
    except ArtifactError:
        raise
    except Exception as error:
        raise _damaged(path, summarize(error)) from error


def _fill(folder: Path, bundle: Bundle) -> None:
    for name, content in bundle.files.items():
        (folder / name).write_bytes(content)
    save_file(bundle.tensors, str(folder / "weights"))
    digests = {name: _digest(folder / name) for name in (*bundle.files, "weights")}
    weights = f"{digests['weights'][:16]}-weights.safetensors"
    digests[weights] = digests.pop("weights")
    (folder / "weights").rename(folder / weights)
    document = {
        "format": FORMAT,
        "version": VERSION,
        **bundle.manifest.model_dump(),
        "weights": weights,
        "files": digests,
    }
    document["signature"] = sign(signed_text(document)) if bundle.signed else None
    (folder / MANIFEST).write_text(json.dumps({**document, "checksum": checksum(document)}, indent=1))
    shutil.copymode(folder / MANIFEST, folder / weights)  # safetensors ignores the umask.
    for file in folder.iterdir():
        with file.open("r+b") as stream:
            os.fsync(stream.fileno())


def _read_manifest(path: Path) -> dict[str, Any]:
    if not (path / MANIFEST).exists():
        raise ArtifactError(f"{path} is not an artifact: it has no {MANIFEST}", help="name a folder made by save()")
    if _inside(path, MANIFEST).stat().st_size > MAX_MANIFEST_BYTES:
        raise _damaged(path, f"{MANIFEST} is past the limit of {MAX_MANIFEST_BYTES // 2**20} MB")
    document = json.loads((path / MANIFEST).read_bytes())
    if not isinstance(document, dict) or document.get("format") != FORMAT:
        raise ArtifactError(
            f"{path} is not an artifact: its {MANIFEST} is not hal's", help="name a folder made by save()"
        )
    return document


def _is_replaceable(path: Path) -> bool:
    """Whether the folder is as good as empty, or is an artifact, even one whose manifest is missing or unreadable."""
    if all(re.fullmatch(_LEFTOVERS, file.name) or _is_own(file) for file in path.iterdir()) or is_artifact(path):
        return True
    if not any(re.fullmatch(_OWN_NAME, file.name) for file in path.iterdir()):
        return False
    try:
        document = json.loads((path / MANIFEST).read_bytes())
    except (FileNotFoundError, ValueError, RecursionError):
        return True
    return isinstance(document, dict) and {"weights", "files"} <= document.keys()


def _is_own(file: Path) -> bool:
    """Whether the file is named by its digest, as only hal's files are."""
    return bool(re.fullmatch(_FILE_NAME, file.name)) and file.is_file() and _digest(file).startswith(file.name[:16])


def is_artifact(path: Path) -> bool:
    """Whether the folder has one of hal's manifests."""
    try:
        return bool(_read_manifest(path))
    except (ArtifactError, ValueError, RecursionError):
        return False


def _inside(folder: Path, name: str) -> Path:
    """The path of an artifact's file. It may be a link, as in a model hub's cache: the checksum covers that."""
    file = folder / name
    if not (name == MANIFEST or re.fullmatch(_FILE_NAME, name)):
        raise _damaged(folder, f"the path {name!r} leaves its folder, or is not one that hal writes")
    if not file.is_file():
        raise _damaged(folder, f"{name} is missing")
    return file


def _digest(file: Path) -> str:
    digest, buffer = hashlib.sha256(), memoryview(bytearray(2**20))
    with file.open("rb", buffering=0) as stream:
        while count := stream.readinto(buffer):
            digest.update(buffer[:count])
    return digest.hexdigest()


def _damaged(path: object, problem: str) -> ArtifactError:
    return ArtifactError(f"the artifact {path} is damaged: {problem}", code="artifact-damaged", help=_AGAIN)


@contextlib.contextmanager
def _locked(file: Path, timeout: float = -1) -> Iterator[None]:
    with FileLock(file, timeout):
        try:
            yield
        finally:
            with contextlib.suppress(OSError):
                file.unlink()


@contextlib.contextmanager
def _writing(path: Path) -> Iterator[None]:
    try:
        yield
    except (OSError, SafetensorError) as error:
        reason = getattr(error, "strerror", None) or error
        raise ArtifactError(
            f"{path} cannot be written: {reason}", help="free some space, or use another path"
        ) from error
