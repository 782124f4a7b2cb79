"""One symbolic graph, run at any size."""
