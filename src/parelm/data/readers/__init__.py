"""From files to documents and records."""
