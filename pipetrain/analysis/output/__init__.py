"""What the analysis commands print or write: text, JSON, tables and plots."""
