"""Recipes: their schema, their overrides, and the built-in ones."""
