"""For plugins: running native tools, and living with native libraries."""
