"""Expansions rewrite a primitive that a runtime lacks, gets wrong or runs slowly. Importing registers them."""

from hal_mhlo.expansions import convolving, iree, iree_functions, shaders, xla  # noqa: F401
