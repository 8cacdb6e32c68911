"""Models that come with the head of a task, from transformers, sentence-transformers, SetFit or peft."""
