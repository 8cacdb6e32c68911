"""Plans the recipe that meets a budget of bytes and minutes."""
