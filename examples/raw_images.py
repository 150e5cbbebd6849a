"""Get back arrays that were saved with `tobytes()`, and have a look at them.

Writes its files, and two PNGs, into the current folder.
"""

import io

import numpy as np
import PIL.Image
import torch

import torchrec_io as tio

# The files as other code wrote them: the size in three features, the label as 8 raw bytes.
with tio.TFRecordWriter("arrays.tfrecord") as raw, tio.TFRecordWriter("jpegs.tfrecord") as jpegs:
    for label, (height, width) in enumerate([(1300, 1920), (480, 640)]):
        rows, columns = np.mgrid[0 : 1 : height * 1j, 0 : 1 : width * 1j]
        array = np.stack([rows, columns, 1 - rows], axis=-1).astype(np.float32)
        sizes = {"height": height, "width": width, "depth": 3}
        raw.write({"image": array.tobytes(), "label": np.int64(label).tobytes(), **sizes})
        PIL.Image.fromarray((array * 255).astype(np.uint8)).save(jpeg := io.BytesIO(), "JPEG")
        jpegs.write({"image": jpeg.getvalue()})

features = {
    "image": tio.Raw(torch.float32, shape=("height", "width", "depth")),
    "label": tio.Raw(torch.int64, shape=()),
}
for sample in tio.TFRecordDataset("arrays.tfrecord", features):
    print(int(sample["label"]), list(sample["image"].shape))
PIL.Image.fromarray((sample["image"] * 255).byte().numpy()).save("array.png")

photo = tio.TFRecordDataset("jpegs.tfrecord", {"image": tio.Image()})[0]["image"]
print(list(photo.shape))
PIL.Image.fromarray(photo.permute(1, 2, 0).numpy()).save("jpeg.png")
# Or, with no code at all: torchrec-io show arrays.tfrecord
