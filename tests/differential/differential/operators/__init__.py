"""Generators of cases that have one operator each."""
