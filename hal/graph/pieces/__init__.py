"""Compiling parts of a graph by themselves: to fall back to PyTorch for the rest, or to find a fault."""
