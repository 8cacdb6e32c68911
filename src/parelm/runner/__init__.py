"""Runs a recipe: its data, preflight, stages, exports and report."""
