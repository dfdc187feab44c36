"""--shard: the strategies that split the state over the ranks, and their checkpoints."""
