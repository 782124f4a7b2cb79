"""The public name of the strategy for Lightning."""

from hal.integrations.lightning.strategy import HalStrategy

__all__ = ["HalStrategy"]
