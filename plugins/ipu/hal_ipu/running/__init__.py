"""The model as the plan rebuilds it, and the emulator, which runs that on the CPU."""
