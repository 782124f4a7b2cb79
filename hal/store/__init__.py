"""What hal keeps on disk: artifacts and the cache."""
