"""Reads a user's table as it really is. Nothing here imports torch."""
