"""`fork`: a new run that has another's rows and state up to one step, and trains on from there."""
