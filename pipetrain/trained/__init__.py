"""Using the models of a run."""
