"""Using the models of a run: `predict`, `export` and `load_model`."""
