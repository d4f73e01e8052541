"""Helpers around torch that know nothing of a run."""
