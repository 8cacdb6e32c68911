"""Has a larger model answer a job's inputs, for `distill` to learn from."""
