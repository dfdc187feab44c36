"""The control plane: ranks report to one coordinator, which says how they go on. No torch."""
