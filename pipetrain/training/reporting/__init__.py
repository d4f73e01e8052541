"""Takes rows, summaries and events to the run's record and to its reporters."""
