"""What a run shows: the terminal, metrics.jsonl and TensorBoard."""
