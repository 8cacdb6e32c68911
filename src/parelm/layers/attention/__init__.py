"""Attention layers, and the ways to give them positions."""
