"""Making a graph of a model: torch.export, and what it needs to follow the model's Python."""
