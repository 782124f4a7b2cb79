"""Lowering rules, one module for each concern. Importing the package registers them."""

from hal_mhlo.rules import (  # noqa: F401
    arithmetic,
    comparisons,
    convolutions,
    indexing,
    networks,
    pooling,
    reductions,
    scattering,
    shapes,
    transcendentals,
)
