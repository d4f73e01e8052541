"""Using the models of a run: `evaluate`, `predict`, `export` and `load_model`."""
