"""Building blocks of models, and the number formats of their weights."""
