"""Tracing the first of a model's repeated layers, and copying its nodes for the others."""
