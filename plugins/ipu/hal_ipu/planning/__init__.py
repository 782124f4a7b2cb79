"""Which module goes on which IPU, and every problem with that. It needs no SDK."""
