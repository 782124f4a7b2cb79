"""The private names of torch that hal uses, and its patches. When a release of torch breaks hal, look here first.

Every module imports on torch 2.0.1. What only graphs need is imported inside its function.
"""
