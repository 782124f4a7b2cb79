"""Native compilers, and the runtimes that run what they make."""
