"""The video workload: its files, and each way of reading one random clip of each video."""

import io
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np
import PIL.Image

from .contenders import CORES
from .episodes import frames as photographs
from .imagenet import AREA, RATIO

BATCH, SIZE, CLIP = 8, 224, range(0, 32, 2)
FRAMES, WIDTH, HEIGHT = 250, 320, 240
SHUFFLE_BUFFER = 16  # For tf.data, 80 MB of videos. Ours shuffle them all.

Batches = Iterator[tuple[Any, Any, Any]]
"""Clips as uint8 `[B, 16, H, W, 3]`, their videos' labels, and their first frames' numbers."""


def _blue(number: Any) -> Any:
    """Return a frame's shade. Shades lie far enough apart for decoders that round differently."""
    return 16 + 8 * (number % 29)


def ramps(count: int) -> list[bytes]:
    """Return JPEGs in which red tells a pixel's column, green its row, and blue the number."""
    x, y = np.meshgrid((np.arange(WIDTH) + 0.5) / WIDTH, (np.arange(HEIGHT) + 0.5) / HEIGHT)
    found = []
    for number in range(count):
        pixels = np.dstack([255 * x, 255 * y, np.full_like(x, _blue(number))])
        image = PIL.Image.fromarray(pixels.round().astype(np.uint8))
        image.save(out := io.BytesIO(), "JPEG", quality=98)
        found.append(out.getvalue())
    return found


def write(folder: Path, count: int, for_check: bool = False) -> list[str]:
    """Write SequenceExamples, unless they are there. Video v begins with the pool's frame v."""
    import torchrec_io as tio

    if not list(folder.glob("videos-*")):
        pool = ramps(256) if for_check else photographs(WIDTH, HEIGHT)
        features = {"label": tio.Fixed("int64"), "frames": tio.FeatureList(tio.Fixed(bytes))}
        with tio.TFRecordWriter(folder / "videos", features, shard_size=16) as writer:
            for label in range(count):
                writer.write({"label": label, "frames": pool[label : label + FRAMES]})
    files = sorted(map(str, folder.glob("videos-*")))
    tio.build_index(files, steps=True)
    return files


def clips(files: list[str], decode: bool = True) -> Any:
    import torchrec_io as tio

    frame = tio.Image(size=SIZE, crop=tio.Crop.random(AREA, RATIO)) if decode else tio.Fixed(bytes)
    features = {"label": tio.Fixed("int64"), "frames": tio.FeatureList(frame)}
    videos = tio.TFRecordDataset(files, features)
    return tio.Steps(videos, {"frames": CLIP}, group=["frames"], edge="drop", per_episode=1)


def ours(files: list[str], workers: int = 0) -> Batches:
    from torch.utils.data import DataLoader

    import torchrec_io as tio

    loader: Any = tio.Loader(clips(files), BATCH, shuffle=True, threads=CORES)
    if workers:
        loader = DataLoader(clips(files), BATCH, True, num_workers=workers, persistent_workers=True)
    while True:
        for batch in loader:
            yield batch["frames"].movedim(2, -1), batch["label"], batch["window"]["step"]


def tf_data(files: list[str], antialias: bool) -> Batches:
    """Choose the frames and the box first, and then decode only that box of those frames."""
    import tensorflow as tf

    def clip(record: Any) -> tuple[Any, Any, Any]:
        context, lists, _ = tf.io.parse_sequence_example(
            record,
            {"label": tf.io.FixedLenFeature((), tf.int64)},
            {"frames": tf.io.FixedLenSequenceFeature((), tf.string)},
        )
        start = tf.random.uniform((), 0, tf.shape(lists["frames"])[0] - CLIP[-1], tf.int32)
        chosen = tf.unstack(tf.gather(lists["frames"], start + list(CLIP)), len(CLIP))
        corner, size, _ = tf.image.sample_distorted_bounding_box(
            tf.image.extract_jpeg_shape(chosen[0]),
            tf.zeros([1, 0, 4]),
            min_object_covered=0,
            aspect_ratio_range=RATIO,
            area_range=AREA,
            max_attempts=10,
            use_image_if_no_bounding_boxes=True,
        )
        box = tf.concat([corner[:2], size[:2]], 0)
        images = tf.stack([tf.image.decode_and_crop_jpeg(each, box, 3) for each in chosen])
        resized = tf.image.resize(images, (SIZE, SIZE), antialias=antialias)
        return tf.cast(resized, tf.uint8), context["label"], start

    auto = tf.data.AUTOTUNE
    data = tf.data.TFRecordDataset(files).repeat().shuffle(SHUFFLE_BUFFER)
    return iter(data.map(clip, auto, False).batch(BATCH).prefetch(2))


def check(batches: Batches) -> float:
    """Check that clips of ramps show the right frames, each in one box. Return the mean area."""
    places, areas, starts = (np.arange(SIZE) + 0.5) / SIZE, [], []
    while len(areas) < 48:
        for clip, label, start in zip(*map(np.asarray, next(batches)), strict=True):
            assert (clip.dtype, clip.shape) == (np.uint8, (len(CLIP), SIZE, SIZE, 3))
            across, left = np.polyfit(places, clip[0, ..., 0].mean(0), 1)
            down, top = np.polyfit(places, clip[0, ..., 1].mean(1), 1)
            box = np.dstack(np.meshgrid(left + across * places, top + down * places))
            assert abs(clip[:, ::8, ::8, :2] - box[::8, ::8]).mean() < 1.5
            assert np.allclose(
                clip[..., 2].mean((1, 2)), _blue(label + start + np.array(CLIP)), atol=3.5
            )
            areas.append(across * down / 255**2)
            starts.append(start)
    assert 0.9 * AREA[0] < min(areas) and np.ptp(starts) > FRAMES / 2
    return float(np.mean(areas))
