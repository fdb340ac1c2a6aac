"""Turns captioned images into a visual backbone, and measures what that backbone is worth."""

__version__ = "0.1.0"
