"""A graph as JSON, and the graphs that are made from that at given sizes."""
