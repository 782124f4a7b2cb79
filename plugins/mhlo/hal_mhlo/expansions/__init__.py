"""Primitives that one runtime lacks, gets wrong or runs slowly, spelt out in others. Importing it registers them."""

from hal_mhlo.expansions import convolving, iree, iree_functions, shaders, xla  # noqa: F401
