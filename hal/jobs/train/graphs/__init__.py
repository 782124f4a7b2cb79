"""Training as transforms of graphs. They give ordinary graphs, which any backend that runs graphs can compile."""
