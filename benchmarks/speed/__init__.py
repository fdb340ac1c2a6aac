"""`make bench`: our training path against plain PyTorch, on a CPU or a GPU."""
