"""What the benchmarks share: memory, the machine, and the results file."""

import json
import multiprocessing
import os
import platform
import re
import subprocess
import tempfile
import time
from collections.abc import Sequence
from contextlib import suppress
from importlib import metadata
from pathlib import Path
from typing import Any

RESULTS = Path(__file__).parent / "results"
DATA = Path(os.environ.get("BENCHMARK_DATA") or Path(tempfile.gettempdir(), "torchrec_io-bench"))

# libc includes the dynamic linker, in which libjpeg looks up its thread-local variables.
_LIBRARIES = {
    "libjpeg": "libjpeg",
    "isal": "isal_",
    "our C": r"_native\.",
    "libc": r"lib[cm][.-]|ld-",
    "kernel": r"\[kernel|\[vdso",
}


def megabytes(field: str, pid: int | str = "self") -> float:
    """Return a memory figure of a process, such as VmHWM or Private_Dirty. Linux only."""
    text = "".join(Path(f"/proc/{pid}/{name}").read_text() for name in ("status", "smaps_rollup"))
    return int(re.findall(rf"^{field}:\s+(\d+)", text, re.MULTILINE)[0]) * 1024 / 1e6


def own_megabytes(pid: int | str = "self") -> float:
    """Return a process's private and shared-memory pages. Mapped files belong to the page cache."""
    text = Path(f"/proc/{pid}/status").read_text()
    return (
        sum(map(int, re.findall(r"^Rss(?:Anon|Shmem):\s+(\d+)", text, re.MULTILINE))) * 1024 / 1e6
    )


def workers_megabytes() -> list[float]:
    """Return the private memory of each child process."""
    return [megabytes("Private_Dirty", each.pid or 0) for each in multiprocessing.active_children()]


def warm(files: list[str]) -> None:
    """Have files in the page cache."""
    for path in files:
        with open(path, "rb", buffering=0) as file:
            while file.read(1 << 20):
                pass


def settle() -> None:
    """Wait, ten seconds at most, for the cores to be idle: a contender prefetches after its run."""

    def busy_ticks() -> int:
        user, nice, system = Path("/proc/stat").read_text().split()[1:4]
        return int(user) + int(nice) + int(system)

    for _ in range(100):
        before = busy_ticks()
        time.sleep(0.1)
        if busy_ticks() - before <= 2:
            return


def cpu_shares(pids: list[Any], seconds: float, parts: Sequence[str]) -> dict[str, float]:
    """Return each part's share of some processes' CPU time, in percent. "Python" is the rest."""
    with tempfile.TemporaryDirectory() as folder:
        # The whole machine is sampled, since following processes fails when a thread ends.
        record = ["perf", "record", "-q", "-a", "-o", "samples", "-F", "2999"]
        subprocess.run([*record, "sleep", str(seconds)], cwd=folder, check=True)
        script = ["perf", "script", "-i", "samples", "-F", "pid,ip,dso"]
        text = subprocess.run(script, cwd=folder, check=True, capture_output=True, text=True).stdout
    samples = dict.fromkeys([*parts, "Python"], 0)
    for pid, path in re.findall(r"^\s*(\d+)\s+\w+ \((.*)\)$", text, re.MULTILINE):
        if int(pid) in pids:
            library = os.path.basename(path)
            samples[next((p for p in parts if re.match(_LIBRARIES[p], library)), "Python")] += 1
    return {part: round(100 * count / sum(samples.values()), 2) for part, count in samples.items()}


def machine() -> dict[str, Any]:
    versions = {"python": platform.python_version()}
    peers = "tensorflow-cpu", "nvidia-dali-cuda120", "tfrecord", "grain"
    for name in ("torch", "numpy", "pillow", *peers):
        with suppress(metadata.PackageNotFoundError):
            versions[name] = metadata.version(name)
    cpu = re.findall(r"model name\s*: (.*)", Path("/proc/cpuinfo").read_text())
    return {"cpu": cpu[0] if cpu else "", "cores": len(os.sched_getaffinity(0)), **versions}


def load(name: str) -> dict[str, Any]:
    return json.loads((RESULTS / f"{name}.json").read_text())


def save(path: Path, results: dict[str, Any]) -> None:
    path.parent.mkdir(exist_ok=True)
    text = json.dumps({"machine": machine(), **results}, indent=1)
    # A list of numbers reads better on one line.
    text = re.sub(r"\[[\d\s.,e+-]+\]", lambda match: json.dumps(json.loads(match[0])), text)
    path.write_text(text + "\n")
