"""The releases of transformers that hal works with."""

from __future__ import annotations

import re

from hal.errors import CompileError

_OLDEST, _FIRST_UNKNOWN = (4, 29), (6, 0)
_MODERN = (4, 56)
"""From this release, models share one kind of cache, and `from_pretrained` takes `dtype`."""


def _installed() -> tuple[str, tuple[int, ...]]:
    import transformers

    return transformers.__version__, tuple(map(int, re.findall(r"\d+", transformers.__version__)[:2]))


def is_modern() -> bool:
    """See `_MODERN`."""
    return _installed()[1] >= _MODERN


def dtype_keyword() -> str:
    """What `from_pretrained` calls its dtype."""
    return "dtype" if is_modern() else "torch_dtype"


def check_release() -> None:
    """Raise unless hal can replace the KV cache of the installed release."""
    version, numbers = _installed()
    if not _OLDEST <= numbers < _FIRST_UNKNOWN:
        raise CompileError(
            f"transformers {version} is installed, and hal compiles generation for releases 4.29 to 5.x",
            code="unsupported-cache",
            help="pip install 'transformers>=4.56,<6'",
        )


def note_old_release(error: BaseException) -> None:
    """Add a note to a compile error under an old release, whose own code is often the cause."""
    version, numbers = _installed()
    if isinstance(error, CompileError) and _OLDEST <= numbers < _MODERN:
        error.notes.append(f"transformers {version} may be the cause: more models compile with 4.56 or later")
