"""What a run achieved, measured on its saved files."""
