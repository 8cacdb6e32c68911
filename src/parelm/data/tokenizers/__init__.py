"""Tokenizers: ours, pretrained ones, and those of other tools."""
