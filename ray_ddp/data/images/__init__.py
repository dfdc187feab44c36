"""The user's own images: folders, tables and .npz files."""
