"""The config: its fields, its files and its input specs."""
