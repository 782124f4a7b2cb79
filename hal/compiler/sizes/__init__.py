"""Compiling for sizes that vary: the symbolic capture, each rung's program, and the check of buckets."""
