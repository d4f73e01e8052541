"""From the values of each batch to rows and summaries."""
