"""Finding plugins, and calling their hooks safely."""
