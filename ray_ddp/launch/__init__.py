"""Starting ranks, watching them and starting them again."""
