"""Using a finished model: text, translations, replies and labels."""
