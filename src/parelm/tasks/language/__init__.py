"""The tasks of language models, whose targets are tokens."""
