"""Running a finished model: scores, text, speed and size."""
