"""Solving, factoring and spectra, as loops over a matrix."""

from hal_mhlo.rules.linalg import householder, linear_systems, spectra  # noqa: F401
