"""The `hal` command."""

from hal.cli.app import main

__all__ = ["main"]
