"""Readers of datasets as their publishers lay them out. Each lists samples; none opens an image."""
