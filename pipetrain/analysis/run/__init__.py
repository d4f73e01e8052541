"""Facts that are read from one run's record: options, scores, weights, loss, audit and timing."""
