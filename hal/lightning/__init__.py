"""Lightning's `Trainer` on hal's backends."""

from hal.lightning.strategy import HalStrategy

__all__ = ["HalStrategy"]
