"""`Data(keep_loaders=True)`: DataLoaders that make their own batches, as under Lightning."""
