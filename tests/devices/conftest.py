from support.devices import llvmpipe  # noqa: F401
