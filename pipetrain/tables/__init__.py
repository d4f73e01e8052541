"""Reads a user's CSV, Parquet or xlsx table. Nothing here imports torch."""
