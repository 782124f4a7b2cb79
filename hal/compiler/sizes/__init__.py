"""Compiling for sizes that vary: the size policies, the probe of small sizes, and the check of padding."""
