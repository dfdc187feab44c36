"""Adapters for other libraries' models."""
