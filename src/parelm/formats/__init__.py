"""Number formats, and how their codes are packed."""
