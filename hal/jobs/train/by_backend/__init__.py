"""Training steps that a backend takes by itself, as an IPU does. No other code knows of them."""
