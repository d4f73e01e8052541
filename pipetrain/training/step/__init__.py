"""One training step: micro-batches, losses, optimizers and schedules."""
