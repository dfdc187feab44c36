"""Samples: which ones each step takes, and how they get from files into batches."""
