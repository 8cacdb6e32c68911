"""Our own architectures."""
