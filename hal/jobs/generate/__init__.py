"""Generation: the jobs that encode, prefill and decode, and the KV cache that they share."""
