"""Compiling the graphs that Dynamo finds in a model which cannot be captured whole."""
