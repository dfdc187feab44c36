"""Training on a stream: what it allows, its steps, and its position in a checkpoint."""
