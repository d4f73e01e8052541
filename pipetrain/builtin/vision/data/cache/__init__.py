"""Decoded images on disk, and the dataset that reads them."""
