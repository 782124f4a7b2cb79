"""Inference: the job for a model's forward, and its call path."""
