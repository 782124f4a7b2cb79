"""Compiling and verifying the programs that train: the core's own, and those of a backend that trains by itself."""
