"""Recipes: their schema, their overrides, and running their stages."""
