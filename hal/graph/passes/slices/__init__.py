"""Computing only the part of a tensor that is used, such as the first token in a classifier's last layer."""
