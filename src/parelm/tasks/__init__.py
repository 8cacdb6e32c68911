"""What a model is for, a file each: how it is scored, what it predicts, and how reports show that."""
