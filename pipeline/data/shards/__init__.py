"""Sharded datasets: their format, writing them, and reading any sample through a node's cache."""
