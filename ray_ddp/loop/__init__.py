"""The default training loop, which drives an `Engine` by a recipe's settings."""
