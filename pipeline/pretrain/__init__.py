"""Pretraining as a task for the training loop: its data, model, validation and probes."""
