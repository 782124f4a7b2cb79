"""For plugins: running native tools, and naming what their code depends on."""
