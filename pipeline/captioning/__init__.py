"""Generating captions, showing what they attend to, and scoring them."""
