"""The one training loop, and what consumes its steps."""
