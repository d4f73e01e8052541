"""Sweeps. `search.py` decides what to train, and an `Executor` of `jobs.py` has it trained."""
