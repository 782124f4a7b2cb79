"""Running the rebuilt model with PopTorch."""
