"""The `core` and `vision` plugins, which use the public API alone, like any other.

Each has a package for each stage. Its `__init__` holds the hook and the factories, and imports
torch only inside them, so that `check` stays quick. The torch code is in the files beside it.
"""
