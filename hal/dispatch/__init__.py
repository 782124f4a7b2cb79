"""The call path: finding a call's variant, and compiling one that is missing."""
