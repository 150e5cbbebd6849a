"""The robot workload: its files, and each way of reading them as shuffled steps."""

import io
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np
import PIL.Image

from torchrec_io import codec
from torchrec_io.features import wire

from .contenders import CORES

BATCH, HISTORY, CHUNK = 64, [-1, 0], range(16)
CAMERAS = ["steps/observation/left", "steps/observation/right", "steps/observation/wrist"]
SIZES = {CAMERAS[0]: 224, CAMERAS[2]: 128}
ACTION = "steps/action"
_PHOTOS = ("astronaut", "chelsea", "coffee", "rocket")


def frames(width: int, height: int, count: int = 512) -> list[bytes]:
    """Return views of real photographs, encoded as TFDS encodes a JPEG."""
    import skimage.data

    rng, found = np.random.default_rng(0), []
    photos = [PIL.Image.fromarray(getattr(skimage.data, name)()) for name in _PHOTOS]
    for number in range(count):
        photo = photos[number % len(photos)]
        across = rng.uniform(320, 450)
        down = across * 9 / 16
        left, top = rng.random(2) * (photo.width - across, photo.height - down)
        view = photo.resize((width, height), box=(left, top, left + across, top + down))
        view.save(out := io.BytesIO(), "JPEG", quality=95)
        found.append(out.getvalue())
    return found


def write(folder: Path, shards: int, episodes: int, small: bool = False) -> list[str]:
    """Write `episodes` in each shard, unless they are there. Small ones have one tiny camera."""
    paths = [folder / f"episodes-{shard:05d}" for shard in range(shards)]
    if not (folder / ".done").exists():
        folder.mkdir(parents=True, exist_ok=True)
        rng, pool = np.random.default_rng(1), frames(16, 16) if small else frames(320, 180)
        for path in paths:
            with open(path, "wb") as file:
                for _ in range(episodes):
                    n = 200 if small else int(rng.integers(150, 301))
                    features: dict[str, Any] = {
                        ACTION: rng.normal(size=7 * n).astype(np.float32),
                        "steps/observation/state": rng.normal(size=14 * n).astype(np.float32),
                        "steps/is_last": (np.arange(n) == n - 1).astype(np.int64),
                        "steps/language_instruction": [b"put the marker in the blue cup"] * n,
                    }
                    for camera in CAMERAS[:1] if small else CAMERAS:
                        features[camera] = [pool[i] for i in rng.integers(len(pool), size=n)]
                    payload = wire.example(features, {})
                    file.write(codec.active().framed(payload))
        (folder / ".done").touch()
    return list(map(str, paths))


def normalise(episode: dict[str, Any]) -> dict[str, Any]:
    return {ACTION: (episode[ACTION] / 2.33).clamp(-1, 1)}


def steps(files: list[str], sizes: dict[str, int] = SIZES, **options: Any) -> Any:
    import torchrec_io as tio

    features = {name: tio.VarLen(tio.Image(size=size)) for name, size in sizes.items()}
    episodes = tio.TFRecordDataset(files, features | {ACTION: tio.VarLen("float32", (7,))})
    return tio.Steps(episodes, dict.fromkeys(sizes, HISTORY) | {ACTION: CHUNK}, **options)


def _endless(loader: Any) -> Iterator[dict[str, Any]]:
    while True:
        for batch in loader:
            yield batch | {"valid": batch["window"]["valid"][ACTION]}


def loader(files: list[str], shuffle: bool, **options: Any) -> Iterator[dict[str, Any]]:
    import torchrec_io as tio

    dataset = steps(files, **options)
    return _endless(tio.Loader(dataset, BATCH, shuffle=shuffle, drop_last=True, threads=CORES))


def dataloader(files: list[str], shuffle: bool) -> Iterator[dict[str, Any]]:
    from torch.utils.data import DataLoader

    options = {"num_workers": CORES, "persistent_workers": True, "drop_last": True}
    return _endless(DataLoader(steps(files), BATCH, shuffle, **options))


def tf_data(
    files: list[str], shuffle: bool, buffer: int, antialias: bool = False
) -> Iterator[dict[str, Any]]:
    """Windows, `unbatch`, `shuffle`, and only then decoding, as Octo's and OpenVLA's loaders do."""
    import tensorflow as tf

    specs = dict.fromkeys(SIZES, tf.io.FixedLenSequenceFeature((), tf.string, allow_missing=True))
    specs[ACTION] = tf.io.FixedLenSequenceFeature((7,), tf.float32, allow_missing=True)

    def cut(serialized: Any) -> dict[str, Any]:
        episode = tf.io.parse_single_example(serialized, specs)
        n = tf.shape(episode[ACTION])[0]
        t = tf.range(n)[:, None]
        found = {name: tf.gather(episode[name], tf.maximum(t + HISTORY, 0)) for name in SIZES}
        ahead = t + list(CHUNK)
        return found | {
            ACTION: tf.gather(episode[ACTION], tf.minimum(ahead, n - 1)),
            "valid": ahead < n,
        }

    def decode(step: dict[str, Any]) -> dict[str, Any]:
        for name, size in SIZES.items():
            images = tf.stack([tf.io.decode_jpeg(each, 3) for each in tf.unstack(step[name], 2)])
            resized = tf.image.resize(images, (size, size), antialias=antialias)
            step[name] = tf.cast(resized, tf.uint8)
        return step

    dataset = tf.data.TFRecordDataset(files).repeat().map(cut).unbatch()
    dataset = dataset.shuffle(buffer) if shuffle else dataset
    dataset = dataset.map(decode, tf.data.AUTOTUNE, deterministic=not shuffle)
    return iter(dataset.batch(BATCH).prefetch(2))
