"""Methods that change a model while it trains."""
