"""The one training loop and its parts: workers, loader, optimiser, checkpoints, early stopping."""
