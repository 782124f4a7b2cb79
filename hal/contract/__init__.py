"""The types that the core and plugins share. Plugins import them from `hal.plugin`."""
