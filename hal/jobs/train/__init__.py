"""Training: a forward and a backward that join autograd, or a whole step as one program."""
