"""A tf.data pipeline, with ragged and sparse features, in PyTorch.

    tf.data.TFRecordDataset(files, "GZIP", num_parallel_reads=2).map(parse).map(scale).batch(4)

Writes its files into the current folder.
"""

import torch
from torch.utils.data import DataLoader

import torchrec_io as tio

features = {
    "price": tio.Fixed(torch.float32),  # FixedLenFeature
    "clicks": tio.VarLen(torch.int64),  # RaggedFeature
    "tags": tio.VarLen(torch.int64),  # VarLenFeature
}
with tio.TFRecordWriter("sessions", features, compression="GZIP", shard_size=4) as writer:
    for n in range(8):
        writer.write({"price": 100 * n, "clicks": range(n % 3), "tags": [n] * (n % 2)})


def scale(sample: dict) -> dict:
    return sample | {"price": sample["price"] / 100}


stream = tio.TFRecordStream("sessions@2", features, interleave=2, transform=scale, batch_size=4)
print(stream.features)  # As tf.data's element_spec
for batch in DataLoader(stream, batch_size=None):
    print(batch["price"].tolist(), [row.tolist() for row in batch["clicks"]])
    print(batch["tags"].to_sparse().indices().tolist())
