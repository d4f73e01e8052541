"""Rebuilds one step of a run."""
