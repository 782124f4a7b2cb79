"""Code for another machine, which is verified where it is loaded."""
