"""From the values of each batch to rows, summaries and reporters."""
