"""Turning a model and a call into a pure function from flat tensors to flat tensors."""
