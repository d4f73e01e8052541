"""`replay`: trains a copy of a run up to one step. `fork` uses the same copy."""
