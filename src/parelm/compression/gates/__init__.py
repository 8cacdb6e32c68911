"""FLOP's structured pruning by gates."""
