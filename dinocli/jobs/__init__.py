"""Whole jobs, from names of inputs to results, as the commands and the Python functions share them."""
