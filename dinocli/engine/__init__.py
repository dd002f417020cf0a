"""One optimiser step, on any micro-batch and any number of ranks."""
