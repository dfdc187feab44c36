"""Chats, completions, texts and preference pairs: from their files to tokens."""
