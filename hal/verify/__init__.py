"""Comparing a compiled model with eager PyTorch."""
