"""What a model is trained to minimize."""
