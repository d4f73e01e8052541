"""Builds a plan and runs it. One step is in `loop`, `update` and `recording.recorder`."""
