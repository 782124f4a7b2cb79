"""What is peculiar to one runtime or lowering. Importing the package registers its expansions."""

from hal_mhlo.targets import convolving, iree, iree_functions, shaders, xla  # noqa: F401
