"""A source, which is a live model or a saved one; its calls as flat tensors; and its guards."""
