"""From a Core ATen graph to the few operators, in one normal form, that every route gets right."""
