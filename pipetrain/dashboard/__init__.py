"""Runs in the browser. `server.py` serves the page in `web/` live, and `report.py` saves it.

Nothing here imports torch, or runs any of a pipeline's code.
"""
