"""Draws the chart and fills the tables in the docs from the JSON: `python -m benchmarks.report`."""

import math
import re
from collections.abc import Iterable
from statistics import median
from typing import Any

from . import clips_report, images_report, robots_report, sequences_report, vision_report
from .contenders import CONTENDERS
from .measure import RESULTS, load
from .workloads import PLAIN

DOCS = RESULTS.parent.parent / "docs"
SPEED = load("speed")["workloads"]
PROFILES, DISKS = load("profiles")["contenders"], load("disks")
REPORTS = clips_report, images_report, robots_report, sequences_report, vision_report
WORKERS = "DataLoader, shuffled, 2 workers"


def rate(workload: str, contender: str, runs: str = "runs") -> float:
    return median(SPEED[workload][contender][runs])


def best_peer(workload: str) -> float:
    return max(rate(workload, name) for name in SPEED[workload] if CONTENDERS[name].is_peer)


def speedup(workload: str, contender: str) -> float:
    return rate(workload, contender) / best_peer(workload)


def table(header: Iterable[str], rows: Iterable[Iterable[Any]]) -> str:
    header = list(header)
    lines = [header, ["---"] * len(header), *rows]
    return "".join(f"| {' | '.join(map(str, line))} |\n" for line in lines)


def parsing() -> str:
    ways = ["Loader", "Loader, shuffled", "DataLoader, shuffled", WORKERS]
    rows = [[way, *(f"{speedup(name, way):.1f}" for name in PLAIN)] for way in ways]
    return table(["Times the fastest peer", *PLAIN], rows)


def profiles() -> str:
    rows = [
        [f"{contender}: {workload}", *(f"{share:.0f}" for share in shares.values())]
        for contender, found in PROFILES.items()
        for workload, shares in found.items()
    ]
    return table(["Percent of CPU time", *PROFILES["Loader"]["tokens"]], rows)


def disks(case: str) -> str:
    rows = [[name, thousands(median(runs))] for name, runs in DISKS[case].items()]
    return table(["", "Thousands of records a second"], rows)


def by_contender(cell: Any, workloads: Iterable[str], needs: str = "runs") -> str:
    workloads = list(workloads)
    rows = [
        [name, *(cell(w, name) if needs in SPEED[w].get(name, ()) else "" for w in workloads)]
        for name in CONTENDERS
    ]
    return table(["", *workloads], [row for row in rows if any(row[1:])])


def thousands(value: float) -> str:
    return f"{value / 1000:,.0f}" if value >= 99_500 else f"{value / 1000:.3g}"


def writing() -> str:
    found = load("writing")["workloads"]
    rows = []
    for workload, runs in found.items():
        ours, *peers = rates = [median(each) for each in runs.values()]
        rows.append([workload, *map(thousands, rates), f"{ours / max(peers):.2f}"])
    return table(["", *next(iter(found.values())), "Over the faster"], rows)


def cache() -> str:
    found = load("cache")["workloads"]

    def over_local(case: dict[str, Any]) -> float:
        return math.floor(100 * median(case["cached"]) / median(case["local"])) / 100

    rows: dict[str, Any] = {
        "Later epochs: rate, over that of local files": lambda c: f"{over_local(c):.2f}",
        "Later epochs: bytes downloaded": lambda c: f"{c['later_bytes']:,}",
        "Two ranks of two workers: downloaded, over the data": lambda c: (
            f"{c['two_ranks_bytes'] / c['bytes']:.3f}"
        ),
        "A quota of half: peak size, over it": lambda c: f"{c['peak'] / c['bound']:.4f}",
        "A quota of half: wrong records": lambda c: c["wrong_records"],
    }
    return table(["", *found], [[name, *map(cell, found.values())] for name, cell in rows.items()])


def wide() -> str:
    found = {name: median(runs) for name, runs in load("wide")["microseconds"].items()}
    rows = [[name, f"{cost:.0f}", f"{cost / found['plain']:.1f}"] for name, cost in found.items()]
    return table(["", "CPU time, µs a record", "Over plain"], rows)


def gpu() -> str:
    if not (RESULTS / "gpu.json").exists():
        return ""
    found = load("gpu")["workloads"]
    ways = next(iter(found.values()))["ways"]

    def cell(way: dict[str, Any] | None) -> str:
        return f"{thousands(median(way['runs']))} ({way['loop_ms']:.2f})" if way else ""

    rows = [[way, *(cell(each["ways"].get(way)) for each in found.values())] for way in ways]
    return table(["", *found], rows)


def tables() -> dict[str, str]:
    scale = load("scale")
    busy = [name for name in SPEED if "busy_runs" in SPEED[name]["tf.data"]]
    sizes = [
        [
            f"{case['records']:,}",
            f"{case['shards']:,}",
            *(f"{case[k]:.2f}" for k in ("index_s", "open_s", "first_batch_s")),
            case["worker_private_mb"],
        ]
        for case in scale.values()
        if "index_s" in case
    ]
    epochs = [[name, *(mb[n - 1] for n in (1, 2, 10, 20))] for name, mb in scale["epochs"].items()]
    other = [
        ["Indexing clicks from the page cache", f"{scale['indexing']['clicks_gb_per_s']} GB/s"],
        [
            "A shuffled remote batch of 64, at 20 ms a request",
            "{batch_ms} ms, or {round_trips} round trips".format(**scale["remote"]),
        ],
        [
            "100 small remote shards with indexes, at 20 ms a request",
            "{open_s:.1f} s to open as a dataset; {stream_s:.1f} s to open and read as a "
            "stream".format(**scale["remote shards"]),
        ],
    ]
    return {
        "jobs": jobs(),
        "parsing": parsing(),
        "rates": by_contender(lambda w, name: thousands(rate(w, name)), SPEED),
        "memory": by_contender(lambda w, name: SPEED[w][name]["peak_mb"], SPEED),
        "busy": by_contender(
            lambda w, name: thousands(rate(w, name, "busy_runs")), busy, "busy_runs"
        ),
        "sizes": table(
            ["Records", "Shards", "Index, s", "Open, s", "First batch, s", "A worker, MB"], sizes
        ),
        "epochs": table(["MB after epoch", "1", "2", "10", "20"], epochs),
        "cold": disks("cold"),
        "shards": disks("many shards"),
        "profiles": profiles(),
        "mixing": table(["", "Classes in a batch of 256"], scale["mixing"].items()),
        "wide": wide(),
        "gpu": gpu(),
        "writing": writing(),
        "cache": cache(),
        "other": table(["", "Measured"], other),
        **{name: table(*parts) for each in REPORTS for name, parts in each.tables().items()},
    }


def whole_jobs() -> dict[str, tuple[float, str]]:
    """Return `Loader`'s rate on each job as a multiple of the fastest peer's, and that peer."""

    def over_peers(found: dict[str, Any], ours: str) -> tuple[float, str]:
        rates = {name: median(each["runs"]) for name, each in found.items()}
        peers = [name for name in rates if name.startswith(("tf.data", "DALI", "Grain"))]
        fastest = max(peers, key=rates.__getitem__)
        return rates[ours] / rates[fastest], fastest

    images = {f"ImageNet {name}": found for name, found in load("images")["recipes"].items()}
    images |= load("vision")["workloads"]
    return {name: over_peers(found, "Loader, shuffled") for name, found in images.items()} | {
        "robot steps": over_peers(load("robots")["rates"], "Loader"),
        "video clips": over_peers(load("clips")["rates"]["video clips"], "Loader"),
        "packed rows": over_peers(load("sequences")["packers"], "Packed"),
    }


def jobs() -> str:
    rows = [[name, f"{ratio:.1f}", peer] for name, (ratio, peer) in whole_jobs().items()]
    return table(["Job", "Times the fastest peer", "That peer"], rows)


def chart() -> None:
    import matplotlib.pyplot as plt

    plt.rcParams.update({"svg.hashsalt": "chart", "svg.fonttype": "none", "font.size": 9})
    figure, (left, right) = plt.subplots(1, 2, figsize=(11, 3.2), layout="constrained")
    series = {"Loader": "#0b5fa5", "Loader, shuffled": "#58a4e0", WORKERS: "#f0a030"}
    ratios = {name.replace(" ", "\n"): ratio for name, (ratio, _) in whole_jobs().items()}
    bars = left.bar(list(ratios), list(ratios.values()), 0.5, color=series["Loader, shuffled"])
    left.bar_label(bars, fmt="%.1f", fontsize=8)
    left.set(title="Whole jobs", ylabel="times the fastest peer")
    for i, (name, colour) in enumerate(series.items()):
        places = [n + (i - 1) * 0.27 for n in range(len(PLAIN))]
        bars = right.bar(places, [speedup(w, name) for w in PLAIN], 0.25, color=colour, label=name)
        right.bar_label(bars, fmt="%.1f", fontsize=8)
    right.set(title="Parsing", xticks=range(len(PLAIN)), xticklabels=list(PLAIN))
    for axes, label in ((left, None), (right, "fastest peer")):
        axes.axhline(1, color="#555555", linestyle="--", linewidth=1, label=label)
        axes.spines[["top", "right"]].set_visible(False)
        axes.margins(y=0.1)
    figure.legend(loc="outside lower center", ncols=4, frameon=False, fontsize=8)
    figure.savefig(DOCS / "speed.svg", metadata={"Date": None, "Creator": None})


def main() -> None:
    found, pattern = tables(), re.compile(r"(<!-- table: (\w+) -->\n)(?:\n(?:\|.*\n)+)?")
    for page in (DOCS / "performance.md", RESULTS.parent / "README.md"):
        page.write_text(pattern.sub(lambda m: f"{m[1]}\n{found[m[2]]}", page.read_text()))
    chart()


if __name__ == "__main__":
    main()
