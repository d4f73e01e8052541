"""The `core` and `vision` plugins, which use the public API alone, like any other.

Modules that hold factories import torch only inside them, so that `check` stays quick.
"""
