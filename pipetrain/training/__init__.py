"""Builds a plan and runs it. `loop`, `update` and `recorder` hold one training step."""
