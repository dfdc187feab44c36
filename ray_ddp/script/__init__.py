"""A user's own training loop, run alike on every rank."""
