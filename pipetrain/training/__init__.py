"""Builds a run and trains or evaluates it. One step is in `loop`, `step` and `recording`."""
