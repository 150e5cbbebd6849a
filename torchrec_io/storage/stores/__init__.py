"""What is particular to each kind of remote store."""
