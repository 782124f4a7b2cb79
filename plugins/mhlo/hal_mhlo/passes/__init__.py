"""Rewrites of the graph of primitives. Each takes the program's results and returns their replacements."""
