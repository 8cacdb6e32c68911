"""Plain decoders: every block is attention and one FFN."""
