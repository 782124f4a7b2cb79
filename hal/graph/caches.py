"""The caches of torch's that would grow with each new shape."""

from __future__ import annotations

import linecache
from contextlib import contextmanager
from typing import Iterator

from hal._torch.tracing import tracer_caches


@contextmanager
def leaving_no_caches() -> Iterator[None]:
    """Tracing adds fake results and generated source to caches that never shrink: 250 kB for each new shape."""
    caches = _, sources = tracer_caches()
    known = [set(cache) for cache in caches]
    try:
        yield
    finally:
        for name in sources.keys() - known[1]:
            linecache.cache.pop(name, None)
        for cache, kept in zip(caches, known):
            for key in cache.keys() - kept:
                cache.pop(key, None)
