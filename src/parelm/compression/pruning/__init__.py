"""Pruning, from single weights to whole blocks."""
