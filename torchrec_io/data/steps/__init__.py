"""Episodes as a dataset of steps."""
