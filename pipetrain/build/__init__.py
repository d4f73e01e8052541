"""Calls a plan's factories for the data, the task and the models."""
