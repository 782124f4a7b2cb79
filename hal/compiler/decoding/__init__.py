"""The eager run and the verification of a decoder's step."""
