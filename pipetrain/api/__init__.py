"""The small types that plugins import. Nothing here imports torch."""
