"""TOML in, a typed plan out. Nothing here imports torch."""
