import os

# Tiny models are quickest on one thread, and child processes then compute as this one does.
os.environ["OMP_NUM_THREADS"] = "1"
# The tests compare bits with the CPU's, so a machine's GPU is used only by those that name it.
os.environ["PIPETRAIN_DEVICE"] = "cpu"
