"""`hal.compile`, `hal.load` and `hal.check`, and what they return."""
