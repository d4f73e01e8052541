"""Reads a split's samples as batches, from datasets and streams, with or without workers."""
