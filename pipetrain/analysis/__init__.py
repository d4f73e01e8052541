"""Answers from records: summaries, findings, comparisons and pictures. No torch."""
