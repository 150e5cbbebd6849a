"""Times TFRecordWriter beside TensorFlow building and writing the same records."""

import argparse
import os
import random
import tempfile
import time
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

import torchrec_io as tio

from . import measure

RUNS = 5
Sample = dict[str, Any]


class Workload(NamedTuple):
    records: int
    features: dict[str, Any]
    sample: Callable[[random.Random], Sample]


WORKLOADS = {
    "one integer": Workload(
        40_000, {"id": tio.Fixed("int64")}, lambda r: {"id": r.getrandbits(30)}
    ),
    "four features": Workload(
        20_000,
        {
            "id": tio.Fixed("int64"),
            "score": tio.Fixed("float32"),
            "name": tio.Fixed(bytes),
            "tokens": tio.VarLen("int64"),
        },
        lambda r: {
            "id": r.getrandbits(30),
            "score": r.random(),
            "name": r.randbytes(12),
            "tokens": [r.getrandbits(15) for _ in range(r.randint(1, 20))],
        },
    ),
    "clicks": Workload(
        3_000,
        {f"f{i}": tio.Fixed("float32" if i < 13 else "int64") for i in range(40)},
        lambda r: {f"f{i}": r.random() if i < 13 else r.getrandbits(20) for i in range(40)},
    ),
    "tokens": Workload(
        2_000,
        {name: tio.Fixed("int64", 512) for name in "abc"},
        lambda r: {
            name: np.random.default_rng(r.getrandbits(32)).integers(0, 30_000, 512)
            for name in "abc"
        },
    ),
    "raw images": Workload(
        10_000,
        {"image": tio.Fixed(bytes), "label": tio.Fixed("int64")},
        lambda r: {"image": r.randbytes(3072), "label": r.randrange(10)},
    ),
}


def ours(path: str, features: dict[str, Any], samples: list[Sample]) -> None:
    with tio.TFRecordWriter(path, features) as writer:
        for sample in samples:
            writer.write(sample)


def tensorflow(path: str, features: dict[str, Any], samples: list[Sample], in_place: bool) -> None:
    """Build each Example with constructors, as TensorFlow's tutorial does, or fill one in place."""
    import tensorflow as tf

    example, feature, group = tf.train.Example, tf.train.Feature, tf.train.Features
    lists = {
        "int64": ("int64_list", tf.train.Int64List),
        "float32": ("float_list", tf.train.FloatList),
        "bytes": ("bytes_list", tf.train.BytesList),
    }
    as_list = {np.ndarray: np.ndarray.tolist, list: None}
    plan = [
        (name, *lists[spec.dtype], type(samples[0][name]) in as_list, as_list.get(type(value)))
        for (name, spec), value in zip(features.items(), samples[0].values(), strict=True)
    ]
    with tf.io.TFRecordWriter(path) as writer:
        for sample in samples:
            if in_place:
                message = example()
                entries = message.features.feature
                for name, kind, _, is_list, convert in plan:
                    values = getattr(entries[name], kind).value
                    if is_list:
                        values.extend(convert(sample[name]) if convert else sample[name])
                    else:
                        values.append(sample[name])
            else:
                entries = {}
                for name, kind, make, is_list, convert in plan:
                    value = convert(sample[name]) if convert else sample[name]
                    entries[name] = feature(**{kind: make(value=value if is_list else [value])})
                message = example(features=group(feature=entries))
            writer.write(message.SerializeToString())
    with open(path, "rb") as file:
        os.fsync(file.fileno())  # As ours does.


CONTENDERS: dict[str, Callable[..., None]] = {
    "TFRecordWriter": ours,
    "TensorFlow, constructors": partial(tensorflow, in_place=False),
    "TensorFlow, in place": partial(tensorflow, in_place=True),
}


def contents(path: str) -> list[Any]:
    """Read a file with TensorFlow."""
    import tensorflow as tf

    return [
        tf.train.Example.FromString(x) for x in tf.data.TFRecordDataset(path).as_numpy_iterator()
    ]


def rates(workload: Workload, folder: str) -> dict[str, list[int]]:
    """Return each contender's records a second, in alternating runs."""
    generator, path = random.Random(0), f"{folder}/out"
    samples = [workload.sample(generator) for _ in range(workload.records)]
    written = []
    for write in CONTENDERS.values():
        write(path, workload.features, samples[:100])
        written.append(contents(path))
    assert len(written[0]) == 100 and all(each == written[0] for each in written)
    found: dict[str, list[int]] = {name: [] for name in CONTENDERS}
    for _ in range(RUNS):
        for name, write in CONTENDERS.items():
            os.remove(path)
            start = time.perf_counter()
            write(path, workload.features, samples)
            found[name].append(round(len(samples) / (time.perf_counter() - start)))
    return found


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--output", type=Path, default=measure.RESULTS / "writing.json")
    args, results = parser.parse_args(), {}
    measure.DATA.mkdir(exist_ok=True)
    with tempfile.TemporaryDirectory(dir=measure.DATA) as folder:
        for name, workload in WORKLOADS.items():
            results[name] = rates(workload, folder)
            print(name, results[name], flush=True)
    measure.save(args.output, {"workloads": results})


if __name__ == "__main__":
    main()
