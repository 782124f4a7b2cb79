"""Training as transforms of graphs, whose results any backend that runs graphs can compile."""
