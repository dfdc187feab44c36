"""Tries a step before it counts, and finds out how it may be split."""
