"""`--profile`: a trace of a few training steps, and where their time went."""
