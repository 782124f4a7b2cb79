"""hal as a backend of `torch.compile`."""
