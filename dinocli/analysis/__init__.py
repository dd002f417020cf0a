"""What features answer: k-NN, the linear probe, neighbours and comparisons."""
