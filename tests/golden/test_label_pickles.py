"""Pickles of `Boxes`, `Geometry` and `Crop.fit` must still load, and draw what they drew.

Never regenerate `labels.pickle`. The first release with these specs wrote it, from `FEATURES`.
"""

import pickle
from pathlib import Path

import numpy as np
import pytest

import torchrec_io as tio
from tests.images import encoded
from tests.support import example, floats, strings, write

JITTER = tio.Crop.fit((0.5, 2), flip=True, group="a")
FEATURES = {
    "image": tio.Image(size=(20, 40), crop=JITTER, fill=(1, 2, 3)),
    "one": tio.Boxes("image", order="xywh", normalized=False, pad=-1),
    "four": tio.Boxes("image", key=list("abcd")),
    "matrix": tio.Geometry("image"),
}
MATRICES = [[-44, 0, 44, 0, 29, -1], [-55, 0, 43, 0, 37, -14], [28, 0, 0, 0, 19, 0]]
BOXES = [0.0, 6.25, 22.0, 20.0, 0.0, 0.0, 15.5, 13.75, 14.0, 4.75, 28.0, 14.25]
CORNERS = [[200, 200, 200], [200, 200, 200], [1, 2, 3]]


def test_pickled_labels_equal_new_ones_and_give_what_they_gave(tmp_path, engine):
    features = pickle.loads((Path(__file__).parent / "pickles/labels.pickle").read_bytes())
    assert features == FEATURES
    sides = {"a": floats(0.25), "b": floats(0.5), "c": floats(0.75), "d": floats(1)}
    image = strings(encoded(np.full((40, 60), 200, np.uint8), "PNG"))
    path = write(tmp_path / "a", [example(sides, image=image, one=floats(30, 10, 30, 20))] * 3)
    (batch,) = tio.Loader(tio.TFRecordDataset(path, features), 3, seed=1)
    assert batch["matrix"][:, :2].flatten(1).tolist() == MATRICES
    assert batch["one"].flatten().tolist() == pytest.approx(BOXES)
    assert batch["four"].values.flatten().tolist() == pytest.approx(BOXES)
    assert batch["image"][:, :, -1, -1].tolist() == CORNERS
