"""Saves a run's state in checkpoints, and resumes or warm-starts from them."""
