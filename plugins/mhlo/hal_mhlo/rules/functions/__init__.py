"""Elementary and special functions."""

from hal_mhlo.rules.functions import bessel, float_bits, incomplete_gamma, polynomials, special, transcendentals  # noqa: F401
