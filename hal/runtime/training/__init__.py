"""The call path of a model whose gradients the core takes, and what its steps keep on the device."""
