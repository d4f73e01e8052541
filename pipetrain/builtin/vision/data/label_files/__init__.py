"""What the readers of label files share: finding images and splits, and reporting faults."""
