"""How many threads a Loader has by default.

If Python takes 1/n of a job's time, n threads keep the GIL busy and more would only wait for it.
The profiles in benchmarks/README.md give n for each workload.
"""

import math
import os
import re
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path
from typing import Any

import torch
from torch.utils.data import ConcatDataset

from ...storage.threads import cpu_count
from .. import indexed
from ..base import TFRecords
from ..mixture import Mixture
from ..packed import Packed
from ..steps.dataset import Steps
from ..stream import TFRecordStream

_FOR_IMAGES, _FOR_OTHERS = 32, 8
_OWN_CGROUP, _CGROUPS = Path("/proc/self/cgroup"), Path("/sys/fs/cgroup")


def default_threads(data: Any) -> int:
    """Return this rank's share of the cores, up to the number that the GIL leaves room for."""
    datasets = list(_datasets(data))
    if not all(isinstance(each, TFRecordStream) or indexed.is_ours(each) for each in datasets):
        return 1
    most = _FOR_IMAGES if all(map(_decodes_images, datasets)) else _FOR_OTHERS
    return min(cores_of_this_rank(), most)


def _datasets(data: Any) -> Iterator[Any]:
    """Yield the datasets and streams under any subsets, concatenations and mixtures."""
    if isinstance(data, Mixture) or type(data := indexed.under_subsets(data)) is ConcatDataset:
        for member in data._mixing.members if isinstance(data, Mixture) else data.datasets:
            yield from _datasets(member)
    else:
        yield data


def _decodes_images(dataset: TFRecords | Steps | Packed) -> bool:
    """Whether a job spends most of its time on images, which needs no GIL."""
    return dataset.transform is None and any(spec._is_image for spec in dataset._specs)


def cores_of_this_rank() -> int:
    """Return this rank's share of the cores, by what its launcher and its cgroup say.

    A rank that is bound to its own cores has been given its share already, so its affinity is
    only an upper limit.
    """
    ranks, shared = _number("LOCAL_WORLD_SIZE"), _shared_cores()
    tasks = _number("SLURM_NTASKS_PER_NODE") or _number("SLURM_STEP_TASKS_PER_NODE") or 1
    if ranks is None and tasks == 1 and (world_size := _number("WORLD_SIZE")):
        ranks = min(world_size, torch.cuda.device_count() or world_size)  # Lightning: one a GPU.
    if per_task := _number("SLURM_CPUS_PER_TASK"):
        shared, tasks = min(shared, per_task), 1
    return max(1, min(cpu_count(), shared // ((ranks or 1) * tasks)))


def _number(variable: str) -> int | None:
    """Return the positive number that a variable begins with. SLURM may write "8(x2)"."""
    found = re.match(r"[1-9]\d*", os.environ.get(variable, ""))
    return int(found[0]) if found else None


def _shared_cores() -> int:
    """Return the machine's cores, or fewer if a cgroup has a cpuset or a quota."""
    limits = [os.cpu_count() or 1]
    own = re.search(r"^0::/(.*)", _text(_OWN_CGROUP), re.MULTILINE)
    below = Path(own[1] if own else "")
    for folder in (_CGROUPS / part for part in (below, *below.parents)):
        version_1 = " ".join(_text(folder / f"cpu/cpu.cfs_{n}_us") for n in ("quota", "period"))
        if quota := re.match(r"(\d+)\s+(\d+)", _text(folder / "cpu.max") or version_1):
            limits.append(math.ceil(int(quota[1]) / int(quota[2])))
    # A container sees its own cpuset at the root. An affinity outside it shows that it is not ours.
    spans = re.findall(r"(\d+)(?:-(\d+))?", _text(_CGROUPS / "cpuset.cpus.effective"))
    if (cpuset := sum(int(last or first) - int(first) + 1 for first, last in spans)) >= cpu_count():
        limits.append(cpuset)
    return min(limits)


def _text(path: Path) -> str:
    with suppress(OSError):
        return path.read_text()
    return ""
