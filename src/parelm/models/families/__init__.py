"""Model families as plain data, a file each. Pruning, the refit and the exporters all read them."""
