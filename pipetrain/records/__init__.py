"""The record of a run: its format, writer and reader. Nothing here imports torch."""
