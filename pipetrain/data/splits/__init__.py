"""Decides which sample goes to which split, and finds stored samples in changed data."""
