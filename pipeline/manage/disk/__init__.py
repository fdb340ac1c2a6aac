"""`virtex clean` and `virtex delete`: what they may remove, and removing it."""
