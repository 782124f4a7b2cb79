"""Running a plan: through PopTorch, or on the emulator."""
