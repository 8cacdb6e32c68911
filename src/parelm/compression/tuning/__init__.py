"""Methods that change how a model trains, and not its size."""
