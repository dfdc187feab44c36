"""Sweeps on Ray Tune, whose trials are ordinary runs."""
