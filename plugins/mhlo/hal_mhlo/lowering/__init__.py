"""The primitives: a few operators, in one normal form, that every route gets right; and their tracer."""
