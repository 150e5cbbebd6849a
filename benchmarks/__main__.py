"""Runs every benchmark that needs no GPU, and rewrites the results, the tables and the chart."""

import subprocess
import sys

if __name__ == "__main__":
    steps = ["speed", "wide", "profiles", "disks", "scale", "writing", "cache", "images", "robots"]
    for step in [*steps, "vision", "sequences", "clips", "report"]:
        subprocess.run([sys.executable, "-m", f"benchmarks.{step}"], check=True)
