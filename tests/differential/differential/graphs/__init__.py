"""Generators of small graphs, for the faults of folding, fusing and planning."""
