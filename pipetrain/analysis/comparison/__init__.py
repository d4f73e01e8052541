"""Several runs side by side: how they differ, how they rank, and whether a lead is significant."""
