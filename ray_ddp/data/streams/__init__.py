"""Data sets that can only be iterated: an IterableDataset, or a Dataset of Ray Data."""
