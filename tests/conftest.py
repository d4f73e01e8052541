import os

# Tiny models are quickest on one thread, and child processes then compute as this one does.
os.environ["OMP_NUM_THREADS"] = "1"
