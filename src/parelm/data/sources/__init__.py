"""Which files `--data` means, and how they fall into splits and tasks."""
