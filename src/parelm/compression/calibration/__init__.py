"""What one-shot methods learn about each layer from some text."""
