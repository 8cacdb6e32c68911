"""Changes to a model's shape."""
