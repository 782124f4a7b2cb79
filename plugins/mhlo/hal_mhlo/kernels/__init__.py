"""hal's own CPU kernels, each written for one shape and one CPU, and compiled by LLVM. They import no torch."""
