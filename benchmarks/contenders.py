"""Each way of reading a workload. A contender returns something to iterate once an epoch."""

from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np

from .workloads import BUCKETS, Workload, specs

CORES = 2


def loader(workload: Workload, files: list[str], **options: Any) -> Iterable[Any]:
    import torchrec_io as tio

    dataset = tio.TFRecordDataset(files, specs(workload))
    return tio.Loader(dataset, workload.batch_size, **({"threads": CORES} | options))


def loader_on_stream(workload: Workload, files: list[str], shuffle: bool = False) -> Iterable[Any]:
    import torchrec_io as tio

    stream = tio.TFRecordStream(files, specs(workload), shuffle=shuffle)
    return tio.Loader(stream, workload.batch_size, threads=CORES)


def _stock(dataset: Any, workers: int, **options: Any) -> Iterable[Any]:
    from torch.utils.data import DataLoader

    return DataLoader(dataset, num_workers=workers, persistent_workers=workers > 0, **options)


def dataloader(workload: Workload, files: list[str], workers: int) -> Iterable[Any]:
    import torchrec_io as tio

    dataset = tio.TFRecordDataset(files, specs(workload))
    return _stock(dataset, workers, batch_size=workload.batch_size, shuffle=True)


def stream(workload: Workload, files: list[str], batched: bool) -> Iterable[Any]:
    import torchrec_io as tio

    inside, outside = (workload.batch_size, None) if batched else (None, workload.batch_size)
    dataset = tio.TFRecordStream(files, specs(workload), batch_size=inside)
    return _stock(dataset, CORES, batch_size=outside)


def tf_data(workload: Workload, files: list[str], parallel_reads: int | None) -> Iterable[Any]:
    import tensorflow as tf

    context, steps = {}, {}
    for name, f in workload.features.items():
        if f.form == "fixed":
            context[name] = tf.io.FixedLenFeature(f.shape, f.dtype)
        elif f.form == "ragged":
            context[name] = tf.io.RaggedFeature(tf.as_dtype(f.dtype))
        elif f.form == "hashed":
            context[name] = tf.io.RaggedFeature(tf.string)
        elif f.form == "steps":
            steps[name] = tf.io.FixedLenSequenceFeature(f.shape, f.dtype)
        else:
            context[name] = tf.io.FixedLenFeature((), tf.string)

    def parse(serialized: Any) -> dict[str, Any]:
        if steps:
            found, lists, _ = tf.io.parse_sequence_example(serialized, context, steps)
            return found | lists
        found = tf.io.parse_example(serialized, context)
        for name, f in workload.features.items():
            if f.form == "raw":
                found[name] = tf.reshape(tf.io.decode_raw(found[name], f.dtype), (-1, *f.shape))
            elif f.form == "hashed":
                found[name] = tf.strings.to_hash_bucket_fast(found[name], BUCKETS)
            elif f.form == "tensor":
                found[name] = tf.ensure_shape(tf.io.parse_tensor(found[name], f.dtype), f.shape)
            elif f.form == "jpeg":
                found[name] = tf.io.decode_jpeg(found[name], channels=3)
        return found

    auto, size = tf.data.AUTOTUNE, workload.batch_size
    data = tf.data.TFRecordDataset(files, workload.compression, num_parallel_reads=parallel_reads)
    if workload.forms & {"tensor", "jpeg"}:  # These have no batched op.
        return data.map(parse, num_parallel_calls=auto).batch(size).prefetch(auto)
    return data.batch(size).map(parse, num_parallel_calls=auto).prefetch(auto)


class _Epochs:
    def __init__(self, epoch: Callable[[], Iterator[Any]]) -> None:
        self._epoch = epoch

    def __iter__(self) -> Iterator[Any]:
        return self._epoch()


def text_index(file: str) -> str:
    return str(Path(file).parent / ".dali" / f"{Path(file).name}.idx")


def dali(workload: Workload, files: list[str]) -> Iterable[Any]:
    from nvidia.dali import fn, pipeline_def, tfrecord, types

    features = {}
    for name, f in workload.features.items():
        if f.form == "fixed":
            kind, zero = (tfrecord.int64, 0) if f.dtype == "int64" else (tfrecord.float32, 0.0)
            features[name] = tfrecord.FixedLenFeature(list(f.shape), kind, zero)
        else:
            features[name] = tfrecord.FixedLenFeature((), tfrecord.string, "")

    @pipeline_def(batch_size=workload.batch_size, num_threads=CORES, device_id=None)
    def pipeline() -> Any:
        indexes = list(map(text_index, files))
        found = fn.readers.tfrecord(path=files, index_path=indexes, features=features, name="in")
        for name, f in workload.features.items():
            if f.form == "raw":
                found[name] = fn.reshape(found[name], shape=f.shape)
            elif f.form == "jpeg":
                found[name] = fn.decoders.image(found[name], output_type=types.RGB)
        return tuple(found[name] for name in features)

    pipe = pipeline()
    pipe.build()

    def epoch() -> Iterator[Any]:
        for _ in range(pipe.epoch_size("in") // workload.batch_size):
            yield {name: out.as_array() for name, out in zip(features, pipe.run(), strict=True)}

    return _Epochs(epoch)


def tfrecord_package(workload: Workload, files: list[str], workers: int) -> Iterable[Any]:
    from tfrecord.torch.dataset import TFRecordDataset
    from torch.utils.data import IterableDataset, get_worker_info

    kinds = {"int64": "int", "float32": "float", "uint8": "byte"}
    description = {name: kinds[f.dtype] for name, f in workload.features.items()}
    compression = workload.compression and workload.compression.lower()

    def shape(sample: dict[str, Any]) -> dict[str, Any]:
        for name, f in workload.features.items():
            value = np.frombuffer(sample[name], f.dtype) if f.form == "raw" else sample[name]
            sample[name] = value.reshape(f.shape)
        return sample

    class Shards(IterableDataset):
        def __iter__(self) -> Iterator[Any]:
            info = get_worker_info()
            for file in files[info.id :: info.num_workers] if info else files:
                yield from TFRecordDataset(
                    file, None, description, transform=shape, compression_type=compression
                )

    return _stock(Shards(), workers, batch_size=workload.batch_size)


def read_and_crc(workload: Workload, files: list[str]) -> Iterable[Any]:
    """The limit: `pread` and both checksums, into a buffer that stays in the CPU's cache."""
    from torchrec_io.codec.framing import Check, FileTable, Ranges
    from torchrec_io.codec.native import NativeEngine

    table, plans = FileTable((file, -1, -1) for file in files), []
    for number, file in enumerate(files):
        offsets, sizes = np.loadtxt(text_index(file), np.int64, ndmin=2).T.copy()
        step, numbers = max(1, (1 << 19) // int(sizes.max())), np.full(len(sizes), number)
        parts = [slice(at, at + step) for at in range(0, len(sizes), step)]
        plans.append([(numbers[part], offsets[part], sizes[part]) for part in parts])
    room = max(int(sizes.sum()) for plan in plans for _, _, sizes in plan)

    def read(plan: list[Any]) -> dict[str, Any]:
        out = np.empty(room, np.uint8)
        for ranges in plan:
            if NativeEngine().read(Ranges(table, *ranges), Check.PAYLOADS, out)[0]:
                raise OSError("A record is damaged.")
        return {"records": np.empty((sum(len(ranges[0]) for ranges in plan), 1), np.uint8)}

    pool = ThreadPoolExecutor(CORES)
    return _Epochs(lambda: pool.map(read, plans))


@dataclass(frozen=True)
class Contender:
    make: Callable[[Workload, list[str]], Iterable[Any]]
    base: str = "torch"
    """Its memory is counted above a bare import of this."""
    is_peer: bool = False
    forms: frozenset[str] | None = None
    """The forms of feature that it can read, if not all."""
    reads_gzip: bool = True
    engine: str = "native"

    def reads(self, workload: Workload) -> bool:
        known = self.forms is None or workload.forms <= self.forms
        return known and (self.reads_gzip or not workload.compression)


_SIMPLE = frozenset({"fixed", "raw"})
LIMIT, DEVICE = "read and CRC alone", "Loader, shuffled, to a device"
CONTENDERS = {
    "tf.data": Contender(partial(tf_data, parallel_reads=None), "tensorflow", True),
    "tf.data, parallel reads": Contender(partial(tf_data, parallel_reads=4), "tensorflow", True),
    "DALI": Contender(dali, "nvidia.dali", True, _SIMPLE | {"jpeg"}, reads_gzip=False),
    "tfrecord": Contender(partial(tfrecord_package, workers=0), "torch", True, _SIMPLE),
    "tfrecord, 2 workers": Contender(partial(tfrecord_package, workers=2), "torch", True, _SIMPLE),
    # Random access reads an inflated copy, which would not be the same work.
    "Loader": Contender(loader, reads_gzip=False),
    "Loader, shuffled": Contender(partial(loader, shuffle=True), reads_gzip=False),
    # "meta" does all that a transfer to a GPU does on the host, and copies nothing.
    DEVICE: Contender(partial(loader, shuffle=True, device="meta"), reads_gzip=False),
    "DataLoader, shuffled": Contender(partial(dataloader, workers=0), reads_gzip=False),
    "DataLoader, shuffled, 2 workers": Contender(partial(dataloader, workers=2), reads_gzip=False),
    "Loader, stream": Contender(loader_on_stream),
    "Loader, shuffled stream": Contender(partial(loader_on_stream, shuffle=True)),
    "DataLoader, batched stream, 2 workers": Contender(partial(stream, batched=True)),
    "DataLoader, stream of samples, 2 workers": Contender(partial(stream, batched=False)),
    "reference engine": Contender(partial(loader, threads=0), reads_gzip=False, engine="python"),
    LIMIT: Contender(read_and_crc, "numpy", reads_gzip=False),
}
