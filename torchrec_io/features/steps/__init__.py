"""Episodes' features, read and decoded a few steps at a time."""
