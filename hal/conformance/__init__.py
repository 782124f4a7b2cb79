"""The conformance suite: does a backend give eager PyTorch's answers?"""
