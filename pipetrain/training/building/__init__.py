"""Adds what only training needs to what `pipetrain.build` makes, giving a `RunState`."""
