"""This backend's own error."""

from __future__ import annotations

from hal import IncompatibleConfigError


class IncompatibleIPUConfigError(IncompatibleConfigError):
    """The IPU config does not fit the model, or its lists do not fit each other."""

    code = "ipu-config"
