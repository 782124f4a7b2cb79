"""Lowering rules, one module for each concern. Importing the package registers them."""

from hal_mhlo.rules import (  # noqa: F401
    arithmetic,
    attention,
    comparisons,
    complex_numbers,
    convolutions,
    experts,
    fourier,
    indexing,
    linear_systems,
    networks,
    pooling,
    recurrent,
    reductions,
    resampling,
    scans,
    scattering,
    shapes,
    sorting,
    special,
    transcendentals,
)
