"""The flow from a config to a compiled model."""
