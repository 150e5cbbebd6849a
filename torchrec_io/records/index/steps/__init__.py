"""The step index: where each value of each episode lies, with a checksum of its own."""
