"""Runs a sweep: many trials of one pipeline, over options, seeds and folds.

`launch.py` opens the sweep's folder, and `search.py` decides which `Job`s to run. An `Executor`
runs them, on this machine (`pool.py`) or on a cluster (`slurm.py`), each through `run_job.py`.
"""
