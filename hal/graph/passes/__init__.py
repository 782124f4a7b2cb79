"""Rewrites that a capture applies to its graph, whatever the backend."""
