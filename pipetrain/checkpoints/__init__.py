"""The checkpoint format: how its values are encoded, and its files written and read."""
