"""Answers questions from runs' records. Nothing here imports torch."""
