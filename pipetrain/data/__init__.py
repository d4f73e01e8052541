"""From the datasets that a factory returns to batches on the device."""
