"""Benchmarks. README.md gives the method and the results."""
