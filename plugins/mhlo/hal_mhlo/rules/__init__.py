"""Lowering rules, one module for each concern. Importing the package registers them."""

from hal_mhlo.rules import (  # noqa: F401
    arithmetic,
    comparisons,
    complex_numbers,
    convolutions,
    fourier,
    indexing,
    linear_systems,
    networks,
    pooling,
    reductions,
    resampling,
    scans,
    scattering,
    shapes,
    sorting,
    special,
    transcendentals,
)
