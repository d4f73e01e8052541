"""Using a run's trained models: `predict`, `export` and `load_model`.

One prediction goes through these modules in turn:

1. `trained_run.py` rebuilds the preprocessor, the task and the model from a checkpoint.
2. `inputs.py` reads a file or folder as batches of `NewSamples`.
3. `predictor.py` turns each batch into `Answers`.
4. `predict.py` has the task make table rows of the answers, or `predict_files.py` a file of each.

For a step with a `predict` of its own, `step_predictions.py` takes the place of 2 and 3.
"""
