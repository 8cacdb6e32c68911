"""The tasks of task models: a body and a head."""
