"""`vision.labelled`: photos whose labels are in a table."""
