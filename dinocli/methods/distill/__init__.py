"""Distill: teach a smaller backbone which images a frozen teacher finds alike."""
