"""A run as storage holds it: its folder, its metrics, and the lease on its name."""
