"""Carrying a batch to the main process, and to a device."""
