"""Draws the chart and fills the tables in the docs from the JSON: `python -m benchmarks.report`."""

import math
import re
from collections.abc import Iterable
from statistics import geometric_mean, median
from typing import Any

from . import images_report, robots_report
from .contenders import CONTENDERS, DEVICE, LIMIT
from .measure import RESULTS, load
from .speed import BUSY_STEP
from .workloads import PLAIN

DOCS = RESULTS.parent.parent / "docs"
SPEED = load("speed")["workloads"]
PROFILES, DISKS = load("profiles")["contenders"], load("disks")
WORKERS, STREAM = "DataLoader, shuffled, 2 workers", "DataLoader, batched stream, 2 workers"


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


def target_row(path: str, target: float, found: dict[str, float]) -> list[str]:
    cells = []
    for name, value in found.items():
        cell = f"{name} {math.floor(value * 100) / 100:.2f}".strip()  # Never rounded up to a pass.
        cells.append(cell if value >= target else f"**{cell}**")
    return [path, f"{target:g}", ", ".join(cells)]


def python_share_row() -> list[str]:
    cells = []
    for name, shares in PROFILES["Loader, shuffled"].items():
        cell = f"{name} {shares['Python']:.1f}%"
        cells.append(cell if shares["Python"] < 10 else f"**{cell}**")
    return ["`Loader`, shuffled: Python's share of the CPU time", "Under 10%", ", ".join(cells)]


def targets() -> str:
    def on(contender: str, workloads: Iterable[str] = PLAIN) -> dict[str, float]:
        return {name: speedup(name, contender) for name in workloads}

    def mean(contender: str) -> dict[str, float]:
        return {"": geometric_mean(on(contender).values())}

    def over(case: str, ours: str, other: str) -> dict[str, float]:
        return {"": median(DISKS[case][ours]) / median(DISKS[case][other])}

    large, shapes = ["spectrograms", "tensors"], ["ragged", "sequences", "random keys"]
    limit = {name: rate(name, "Loader") / rate(name, LIMIT) for name in large}
    device = {name: rate(name, DEVICE) / rate(name, "Loader, shuffled") for name in PLAIN}
    bound = PLAIN["tokens"].batch_size / BUSY_STEP
    busy = {"tokens": rate("tokens", "Loader, shuffled", "busy_runs") / bound}
    memory = {
        name: found["tf.data"]["peak_mb"] / found.get("Loader", found["Loader, stream"])["peak_mb"]
        for name, found in SPEED.items()
    }
    rows = [
        ("`Loader`, in order", 3, on("Loader")),
        ("The same, geometric mean", 5.5, mean("Loader")),
        ("`Loader`, shuffled", 3.3, on("Loader, shuffled")),
        ("The same, geometric mean", 4.5, mean("Loader, shuffled")),
        ("`Loader`, shuffled, to a device, over without one", 0.9, device),
        ("DataLoader, shuffled, 2 workers", 1.5, on(WORKERS)),
        ("DataLoader, shuffled, no workers", 1.3, on("DataLoader, shuffled")),
        ("DataLoader, batched stream, 2 workers", 2, on(STREAM, [*PLAIN, "GZIP"])),
        ("`Loader`, stream", 3, on("Loader, stream", ["GZIP"])),
        ("`Loader`, shuffled stream of large records", 2, on("Loader, shuffled stream", large)),
        ("`Loader`, other shapes of data", 2, on("Loader", [*shapes, "string ids"])),
        ("`Loader`, decoding", 1, on("Loader", ["JPEG"])),
        ("`Loader`, over read and CRC alone", 0.6, limit),
        (
            "Cold and shuffled, over plain `pread`",
            2.5,
            over("cold", "Loader, shuffled", "plain pread"),
        ),
        ("2,000 shards, over four", 0.8, over("many shards", "2,000 shards", "4 shards")),
        ("With a busy step, over the most that it allows", 0.85, busy),
        ("tf.data's peak memory, over `Loader`'s", 1, memory),
    ]
    lines = [*(target_row(*row) for row in rows), python_share_row()]
    return table(["Path", "Target", "Measured"], lines)


def profiles() -> str:
    rows = [
        [f"{contender}: {workload}", *(f"{share:.0f}" for share in shares.values())]
        for contender, found in PROFILES.items()
        for workload, shares in found.items()
    ]
    return table(["Percent of CPU time", *PROFILES["Loader"]["tokens"]], rows)


def threads() -> str:
    """If Python takes 1/n of the CPU time, n threads keep the GIL busy."""
    jobs = {
        "ImageNet training": load("images")["recipes"]["training"]["Loader, shuffled"],
        "robot steps": load("robots")["rates"]["Loader"],
    }
    rows = [[name, "", int(100 / found["profile"]["Python"])] for name, found in jobs.items()]
    for name in PLAIN:
        shares = [PROFILES[order][name]["Python"] for order in ("Loader", "Loader, shuffled")]
        rows.append([name, *(int(100 / share) for share in shares)])
    return table(["Threads at which the GIL is always held", "In order", "Shuffled"], rows)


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

    rows: list[tuple[str, str, Any]] = [
        ("Later epochs: rate, over that of local files", "0.8", lambda c: f"{over_local(c):.2f}"),
        ("Later epochs: bytes downloaded", "0", lambda c: f"{c['later_bytes']:,}"),
        (
            "Two ranks of two workers: downloaded, over the data",
            "1.1",
            lambda c: f"{c['two_ranks_bytes'] / c['bytes']:.3f}",
        ),
        ("Bound of half: peak size, over it", "1", lambda c: f"{c['peak'] / c['bound']:.4f}"),
        ("Bound of half: wrong records", "0", lambda c: c["wrong_records"]),
    ]
    cells = [[name, target, *map(cell, found.values())] for name, target, cell in rows]
    return table(["", "Target", *found], cells)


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
        "targets": targets(),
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
        "threads": threads(),
        "mixing": table(["", "Classes in a batch of 256"], scale["mixing"].items()),
        "wide": wide(),
        "gpu": gpu(),
        "writing": writing(),
        "cache": cache(),
        "other": table(["", "Measured"], other),
        **{name: table(*parts) for name, parts in images_report.tables().items()},
        **{name: table(*parts) for name, parts in robots_report.tables().items()},
    }


def whole_jobs() -> dict[str, float]:
    """Return `Loader`'s rate on each job, shuffled, as a multiple of the fastest peer's."""
    recipes = load("images")["recipes"]
    robots = load("robots")["rates"]

    def over_peers(found: dict[str, Any], ours: str) -> float:
        rates = {name: median(each["runs"]) for name, each in found.items()}
        return rates[ours] / max(rates[n] for n in rates if n.startswith(("tf.data", "DALI")))

    jobs = {f"ImageNet\n{r}": over_peers(found, "Loader, shuffled") for r, found in recipes.items()}
    return jobs | {"robot\nsteps": over_peers(robots, "Loader")}


def chart() -> None:
    import matplotlib.pyplot as plt

    plt.rcParams.update({"svg.hashsalt": "chart", "svg.fonttype": "none", "font.size": 9})
    figure, (left, right) = plt.subplots(
        1, 2, figsize=(9, 3.2), layout="constrained", width_ratios=[3, 7]
    )
    series = {"Loader": "#0b5fa5", "Loader, shuffled": "#58a4e0", WORKERS: "#f0a030"}
    jobs = whole_jobs()
    bars = left.bar(list(jobs), list(jobs.values()), 0.5, color=series["Loader, shuffled"])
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
    page, found = DOCS / "performance.md", tables()
    pattern = re.compile(r"(<!-- table: (\w+) -->\n)(?:\n(?:\|.*\n)+)?")
    page.write_text(pattern.sub(lambda m: f"{m[1]}\n{found[m[2]]}", page.read_text()))
    chart()


if __name__ == "__main__":
    main()
