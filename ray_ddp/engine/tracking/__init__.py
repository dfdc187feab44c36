"""Finds, saves and restores what changes among the objects that a recipe holds."""
