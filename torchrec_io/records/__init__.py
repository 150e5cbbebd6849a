"""Framing: finding, reading, checking and writing records."""
