"""Steps, against windows cut from TFDS's own episodes. Takes a scratch folder, and RLDS folders."""

import sys
from pathlib import Path

import numpy as np
import tensorflow as tf
import tensorflow_datasets as tfds
import torch

import torchrec_io as tio
from tests.fixtures import generate

f, rng, OFFSETS = tfds.features, np.random.default_rng(0), [-2, 0, 1, 5]
STEP = {
    "action": (f.Tensor(shape=(7,), dtype=np.float32), lambda t: rng.random(7, np.float32)),
    "embedding": (f.Tensor(shape=(512,), dtype=np.float32), lambda t: rng.random(512, np.float32)),
    "grid": (f.Tensor(shape=(20, 20), dtype=np.uint8), lambda t: generate.pixels(20, 20)),
    "clock": (f.Tensor(shape=(), dtype=np.uint64), lambda t: np.uint64(2**63 + t)),
    "is_first": (f.Tensor(shape=(), dtype=np.bool_), lambda t: t == 0),
    "text": (f.Text(), lambda t: "é" * (t % 3)),
    "png": (f.Image(shape=(12, 9, 3)), lambda t: generate.pixels(12, 9, 3)),
    "jpeg": (f.Image(shape=(8, 8, 3), encoding_format="jpeg"), lambda t: generate.pixels(8, 8, 3)),
    "any_size": (f.Image(), lambda t: generate.pixels(4, 6, 3)),
    "depth": (f.Image(shape=(5, 4, 1), dtype=np.float32), lambda t: rng.random((5, 4, 1), "f4")),
    "exact": (f.Tensor(shape=(3,), dtype=np.float64, encoding="zlib"), lambda t: rng.random(3)),
    "points": (
        f.Tensor(shape=(None, 2), dtype=np.float64, encoding="bytes"),
        lambda t: rng.random((1 + t % 3, 2)),
    ),
    "free": (
        f.Tensor(shape=(None, None), dtype=np.float64, encoding="bytes"),
        lambda t: rng.random((1 + t % 2, 1 + t % 3)),
    ),
    "contacts": (f.Sequence(f.Tensor(shape=(), dtype=np.int64)), lambda t: list(range(t % 3))),
}


def leaves(tree, prefix=""):
    for name, value in tree.items():
        if hasattr(value, "keys"):
            yield from leaves(value, f"{prefix}{name}/")
        else:
            yield f"{prefix}{name}", value


def theirs(folder):
    """Yield each episode's steps. TensorFlow's default JPEG decoding is inexact."""
    builder = tfds.builder_from_directory(str(folder))

    @tfds.decode.make_decoder()
    def exactly(encoded, feature):
        return tf.io.decode_jpeg(encoded, 3, dct_method="INTEGER_ACCURATE")

    def decoders(feature):
        if isinstance(feature, f.Image):
            return exactly() if feature.encoding_format == "jpeg" else None
        found = {k: decoders(v) for k, v in feature.items()} if hasattr(feature, "keys") else {}
        return {name: each for name, each in found.items() if each}

    steps = {"steps": decoders(builder.info.features["steps"].feature)}
    config = tfds.ReadConfig(interleave_cycle_length=1)
    for episode in tfds.as_numpy(builder.as_dataset("train", decoders=steps, read_config=config)):
        yield [dict(leaves(step, "steps/")) for step in episode["steps"]]


def same(ours, expected):
    if isinstance(ours, str):
        return ours.encode() == expected
    ours = ours.movedim(0, -1) if ours.ndim == 3 else ours  # Only images have three dimensions.
    return ours.numpy().dtype == expected.dtype and np.array_equal(ours, expected)


def compare(folder, episodes, **options):
    windows = dict.fromkeys(next(filter(None, episodes))[0], OFFSETS)
    steps = tio.Steps(tio.TFRecordDataset.from_tfds(folder, "train"), windows, **options)
    places = [(episode, t) for episode in episodes for t in range(len(episode))]
    assert len(steps) == len(places) > 0
    for indices in torch.randperm(len(steps)).split(50):
        batch = dict(leaves(steps[indices]))
        for row, (episode, t) in enumerate(places[index] for index in indices):
            for name in windows:
                valid = batch[f"window/valid/{name}"][row].tolist()
                assert valid == [0 <= t + d < len(episode) for d in OFFSETS]
                for ours, d in zip(batch[name][row], OFFSETS, strict=True):
                    assert same(ours, episode[min(max(t + d, 0), len(episode) - 1)][name]), name


def episode(number):
    steps = range([45, 0, 1][number])
    return {"steps": [{name: make(t) for name, (_, make) in STEP.items()} for t in steps]}


features = f.FeaturesDict({"steps": f.Dataset({name: each for name, (each, _) in STEP.items()})})
generate.describe = lambda *arguments: None  # What the fixtures also save is not needed.
generate.write_tfds(Path(sys.argv[1]), "robot", features, episode)
for folder in (Path(sys.argv[1], "robot/1.0.0"), *sys.argv[2:]):
    expected = list(theirs(folder))
    compare(folder, expected)
    compare(folder, expected, prepare=dict)
print("agree")
