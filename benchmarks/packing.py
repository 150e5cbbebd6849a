"""Each way of packing documents into rows. A packer returns something to iterate once an epoch."""

from collections.abc import Callable, Iterable
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np

from .contenders import CORES

ROW, BATCH, VOCABULARY = 1024, 32, 50_257


def features() -> dict[str, Any]:
    import torchrec_io as tio

    return {"ids": tio.VarLen("int64")}


def lognormal_lengths(count: int) -> np.ndarray:
    """Return the lengths of documents that together fill whole rows."""
    lengths = np.ceil(np.random.default_rng(0).lognormal(np.log(350), 1.2, count)).astype(np.int64)
    lengths[-1] += -lengths.sum() % ROW
    return lengths


def prepare(folder: Path, count: int) -> list[str]:
    """Write four shards unless they exist. No token is 0, which pads."""
    import torchrec_io as tio

    if not list(folder.glob("data-*")):
        rng = np.random.default_rng(1)
        with tio.TFRecordWriter(folder / "data", features(), shard_size=count // 4) as writer:
            for length in lognormal_lengths(count):
                writer.write({"ids": rng.integers(1, VOCABULARY, length)})
    files = sorted(map(str, folder.glob("data-*")))
    tio.build_index(files, lengths=["ids"])
    return files


def packed(files: list[str], split: bool) -> Iterable[Any]:
    import torchrec_io as tio

    rows = tio.Packed(tio.TFRecordDataset(files, features()), ROW, split=split)
    return tio.Loader(rows, BATCH, shuffle=True, threads=CORES)


def tf_data(files: list[str]) -> Iterable[Any]:
    """Join and cut in file order, with no segment ids and no positions."""
    import tensorflow as tf

    def parse(serialized: Any) -> Any:
        return tf.io.parse_example(serialized, {"ids": tf.io.RaggedFeature(tf.int64)})["ids"].values

    auto = tf.data.AUTOTUNE
    tokens = tf.data.TFRecordDataset(files).batch(256).map(parse, num_parallel_calls=auto)
    rows = tokens.rebatch(BATCH * ROW).map(lambda ids: {"ids": tf.reshape(ids, (-1, ROW))})
    return rows.prefetch(auto)


def grain_packer(files: list[str], split: bool, workers: int) -> Iterable[Any]:
    """Pack our dataset's shuffled documents with Grain. Its threads only slow it down here."""
    import grain
    from absl import flags

    import torchrec_io as tio

    class Cut(grain.experimental.FlatMapTransform):
        """First fit refuses a document that is longer than a row."""

        def flat_map(self, document: Any) -> list[Any]:
            ids = document["ids"]
            return [{"ids": ids[at : at + ROW]} for at in range(0, len(ids), ROW)]

    flags.FLAGS.mark_as_parsed()
    source = grain.MapDataset.source(tio.TFRecordDataset(files, features())).shuffle(0)
    documents = source.map(lambda document: {"ids": document["ids"].numpy()})
    documents = documents.to_iter_dataset(grain.ReadOptions(0, 0))
    if split:
        rows = grain.experimental.ConcatThenSplitIterDataset(documents, length_struct={"ids": ROW})
    else:
        pieces = grain.experimental.FlatMapIterDataset(documents, Cut())
        rows = grain.experimental.FirstFitPackIterDataset(
            pieces, length_struct={"ids": ROW}, num_packing_bins=128
        )
    batches = rows.batch(BATCH)
    return batches.mp_prefetch(grain.MultiprocessingOptions(workers)) if workers else batches


PACKERS: dict[str, Callable[[list[str]], Iterable[Any]]] = {
    "Packed": partial(packed, split=True),
    "Packed, split=False": partial(packed, split=False),
    "tf.data, a bare cut in file order": tf_data,
    "Grain, concatenate then split": partial(grain_packer, split=True, workers=0),
    "Grain, concatenate then split, 2 workers": partial(grain_packer, split=True, workers=CORES),
    "Grain, first fit": partial(grain_packer, split=False, workers=0),
    "Grain, first fit, 2 workers": partial(grain_packer, split=False, workers=CORES),
}
