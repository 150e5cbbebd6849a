"""Pickles of `Audio` and `Encoded` must still load, and random crops and clips stay as they were.

Never regenerate `sounds.pickle`. The first release with these specs wrote it, from `FEATURES`.
"""

import io
import pickle
from functools import partial
from pathlib import Path

import numpy as np
import soundfile

import torchrec_io as tio
from tests.support import example, ints, strings, write

FEATURES = {
    "crop": tio.Audio(max_length=2, crop="random", sample_rate=8000, pad=0, key="sound"),
    "absent": tio.Audio(channels=2, default=[[1, 2]]),
    "bytes": tio.Encoded(partial(np.frombuffer, dtype="u1"), default=b"\1", pad=9),
}
STARTS, STEPS = [88, 95, 318], [470, 973, 755, 165, 231, 61]


def ramps(folder):
    soundfile.write(out := io.BytesIO(), np.arange(1000, dtype=np.int16), 8000, format="WAV")
    payload = example(sound=strings(out.getvalue()), bytes=strings(b"\3\4"), t=ints(*range(1000)))
    return write(folder / "a", [payload] * 3)


def test_pickled_specs_give_what_they_gave(tmp_path):
    features = pickle.loads((Path(__file__).parent / "pickles/sounds.pickle").read_bytes())
    assert features["crop"] == FEATURES["crop"] and features["absent"] == FEATURES["absent"]
    (batch,) = tio.Loader(tio.TFRecordDataset(ramps(tmp_path), features), 3, seed=1)
    assert (batch["crop"] * 2**15).tolist() == [[start, start + 1] for start in STARTS]
    assert batch["absent"].values.tolist() == [[1, 2]] * 3
    assert batch["bytes"].tolist() == [[3, 4]] * 3


def test_episodes_draw_the_steps_that_they_drew(tmp_path):
    episodes = tio.TFRecordDataset(ramps(tmp_path), {"t": tio.VarLen("int64")})
    (batch,) = tio.Loader(tio.Steps(episodes, group=None, per_episode=2), 6, seed=1)
    assert batch["t"].tolist() == STEPS
