"""Encoders that come with the head of a task, from transformers or sentence-transformers."""
