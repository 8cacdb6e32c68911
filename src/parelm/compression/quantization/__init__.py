"""Quantization, after training and during it."""
