"""One micro-batch on the CPU, under the IPU's arithmetic: what planning needs to know of a model."""
