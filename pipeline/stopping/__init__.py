"""Stops a process's run safely on a signal, and detects that it has hung."""
