"""Compiling for sizes that vary: the symbolic capture, each bucket's program, and the check of buckets."""
