"""Spectrograms that were stored as flat float lists: shuffle, batch and prefetch them.

Writes its file into the current folder.
"""

import torch

import torchrec_io as tio

with tio.TFRecordWriter("spectrograms.tfrecord") as writer:
    for _ in range(70):
        writer.write({"mixture": torch.rand(201 * 21), "speech": torch.rand(201 * 22)})

# Each list becomes rows of 21 or 22 values, as with TensorFlow's FixedLenSequenceFeature([21]).
features = {
    "mixture": tio.VarLen(torch.float32, shape=(21,), pad=0),
    "speech": tio.VarLen(torch.float32, shape=(22,), pad=0),
}
stream = tio.TFRecordStream("spectrograms.tfrecord", features, shuffle=True, buffer_size=1000)
for batch in tio.Loader(stream, batch_size=32, drop_last=True, prefetch=2):
    print(list(batch["mixture"].shape), list(batch["speech"].shape))
