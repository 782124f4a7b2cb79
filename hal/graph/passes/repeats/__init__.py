"""Tracing one of a model's like layers, and copying its nodes for the others."""
