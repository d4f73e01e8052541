"""Reads and checks the [sweep] table of a pipeline. The package `sweeps` runs the search."""
