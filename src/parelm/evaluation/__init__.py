"""Measures of a finished model: scores, speed and size."""
