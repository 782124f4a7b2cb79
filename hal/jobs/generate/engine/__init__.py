"""Many generations at once: continuous batching over the slots of one cache."""
