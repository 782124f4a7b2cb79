"""The strategy for Lightning. `hal.lightning` exports it."""
