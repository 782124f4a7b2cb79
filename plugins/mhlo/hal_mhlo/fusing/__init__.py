"""Finding the parts of a graph of primitives that hal's own kernels compute, and putting calls in their place."""
