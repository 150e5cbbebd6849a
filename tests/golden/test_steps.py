"""A stored step index must open in every later release. Never regenerate `steps`."""

import shutil
from pathlib import Path

import torchrec_io as tio
from tests.support import example, floats, ints, plain, strings, write
from torchrec_io.records.scanner import Scanner

FEATURES = {
    "frame": tio.VarLen(bytes),
    "text": tio.VarLen(str),
    "tick": tio.VarLen("int64"),
    "wide": tio.VarLen("float32", (70,)),
    "pose": tio.FeatureList(tio.Fixed("float32", (2,))),
}
LENGTHS = [2, 0, 66]


def step(t):
    frame = bytes([t]) * (300 if t < 2 else 3)
    return {"frame": frame, "text": "go", "tick": 5 - t**3, "wide": [t] * 70, "pose": [t, 0.5]}


def write_samples(folder):
    payloads = [
        example(
            frame=strings(*(each["frame"] for each in steps)),
            text=strings(*(each["text"].encode() for each in steps)),
            tick=ints(*(each["tick"] for each in steps)),
            wide=floats(*(value for each in steps for value in each["wide"])),
            lists={"pose": [floats(*each["pose"]) for each in steps]},
        )
        for steps in ([step(t) for t in range(n)] for n in LENGTHS)
    ]
    tio.build_index(write(folder / "episodes", payloads), steps=True)


def test_a_stored_step_index_opens(tmp_path, monkeypatch, engine):
    monkeypatch.delattr(Scanner, "take")  # So that the stored index has to serve.
    copy = shutil.copytree(
        Path(__file__).parent / "steps", tmp_path / "copy", copy_function=shutil.copy
    )
    steps = tio.Steps(tio.TFRecordDataset(copy, FEATURES), group=None)
    found = [{name: plain(sample[name]) for name in FEATURES} for sample in steps]
    assert found == [step(t) for n in LENGTHS for t in range(n)]
