"""From a graph of primitives to MLIR, by torch-mlir."""
