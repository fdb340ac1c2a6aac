"""The built-in recipes, and how a recipe and `key=value` arguments become a config."""
