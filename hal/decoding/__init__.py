"""A decoder's step as flat tensors: the sizes that it is compiled for, and the cache that it carries."""
