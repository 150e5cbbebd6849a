"""ImageNet's two recipes, as each library does them best, and JPEGs for them to read.

Every pipeline is endless, and gives uint8 batches of images and labels.
"""

import io
import itertools
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import PIL.Image

from .contenders import CORES, text_index
from .workloads import SHARDS

BATCH, SIZE, FRACTION = 64, 224, 0.875
AREA, RATIO = (0.08, 1.0), (3 / 4, 4 / 3)
SHUFFLE_BUFFER = 1024  # For the peers. Ours shuffle all records.

# Photographs that come with scikit-image.
PHOTOS = ["astronaut.png", "chelsea.png", "coffee.png", "ihc.png", "rocket.jpg"]
PHOTOS += ["hubble_deep_field.jpg", "motorcycle_left.png", "motorcycle_right.png"]
SIZES = [(500, 375)] * 4 + [(500, 333), (375, 500), (333, 500), (500, 500), (400, 300), (640, 480)]

Batches = Iterator[tuple[Any, ...]]
Sizes = list[tuple[int, int]]


def photographs(count: int, sizes: Sizes = SIZES) -> Iterator[bytes]:
    """Yield distinct JPEGs, of about 95 kB on average, as ImageNet's are."""
    import skimage.data

    folder, rng = Path(skimage.data.__file__).parent, np.random.default_rng(0)
    photos = [PIL.Image.open(folder / name).convert("RGB") for name in PHOTOS]
    for photo, size in itertools.islice(
        zip(*map(itertools.cycle, (photos, sizes)), strict=True), count
    ):
        box = np.array(size) * min(np.divide(photo.size, size)) * rng.uniform(0.85, 1)
        corner = (photo.size - box) * rng.random(2)
        part = photo.resize(size, PIL.Image.Resampling.LANCZOS, (*corner, *(corner + box)))
        options = {"quality": int(rng.integers(92, 99)), "subsampling": int(rng.choice([0, 2]))}
        part.save(out := io.BytesIO(), "JPEG", **options)
        yield out.getvalue()


def ramps(count: int, sizes: Sizes = SIZES) -> Iterator[bytes]:
    """Yield JPEGs in which red tells a pixel's column, green its row, and blue the label."""
    for label, (width, height) in zip(range(count), itertools.cycle(sizes)):
        x, y = np.meshgrid((np.arange(width) + 0.5) / width, (np.arange(height) + 0.5) / height)
        pixels = np.dstack([255 * x, 255 * y, np.full_like(x, label % 256)]).round()
        PIL.Image.fromarray(pixels.astype(np.uint8)).save(out := io.BytesIO(), "JPEG", quality=98)
        yield out.getvalue()


def prepare(
    folder: Path,
    jpegs: Callable[[int], Iterator[bytes]],
    count: int,
    labels: Callable[[int], dict[str, Any]] = lambda number: {"label": number},
) -> list[str]:
    """Write shards unless they exist. `labels` gives the other features of each record."""
    import torchrec_io as tio

    if not list(folder.glob("data-*")):
        with tio.TFRecordWriter(folder / "data", shard_size=count // SHARDS) as writer:
            pool = itertools.cycle(jpegs(min(count, 1024)))
            for number, image in zip(range(count), pool, strict=False):
                writer.write({"image": image, **labels(number)})
    files = sorted(map(str, folder.glob("data-*")))
    tio.build_index(files)
    if not (folder / ".dali").exists():
        tio.build_index(files, format="dali", directory=folder / ".dali")
    return files


def ours(files: list[str], training: bool, workers: int = 0) -> Batches:
    from torch.utils.data import DataLoader

    import torchrec_io as tio

    crop = tio.Crop.random(flip=True) if training else tio.Crop.center(FRACTION)
    features = {"image": tio.Image(size=SIZE, crop=crop), "label": tio.Fixed("int64")}
    dataset = tio.TFRecordDataset(files, features)
    if workers:
        loader: Any = DataLoader(dataset, BATCH, True, num_workers=workers, persistent_workers=True)
    else:
        loader = tio.Loader(dataset, BATCH, shuffle=True, threads=CORES)
    while True:
        for batch in loader:
            yield batch["image"].permute(0, 2, 3, 1), batch["label"]


def tf_data(files: list[str], training: bool, antialias: bool) -> Batches:
    import tensorflow as tf

    features = {
        "image": tf.io.FixedLenFeature((), tf.string),
        "label": tf.io.FixedLenFeature((), tf.int64),
    }

    def decode(found: dict[str, Any]) -> tuple[Any, Any]:
        shape = tf.image.extract_jpeg_shape(found["image"])
        if training:
            corner, size, _ = tf.image.sample_distorted_bounding_box(
                shape,
                tf.zeros([1, 0, 4]),
                min_object_covered=0,
                aspect_ratio_range=RATIO,
                area_range=AREA,
                max_attempts=10,
                use_image_if_no_bounding_boxes=True,
            )
            box = tf.concat([corner[:2], size[:2]], 0)
        else:
            side = tf.cast(FRACTION * tf.cast(tf.reduce_min(shape[:2]), tf.float32), tf.int32)
            box = tf.concat([(shape[:2] - side) // 2, [side, side]], 0)
        image = tf.image.decode_and_crop_jpeg(found["image"], box, channels=3)
        image = tf.cast(tf.image.resize(image, (SIZE, SIZE), antialias=antialias), tf.uint8)
        return tf.image.random_flip_left_right(image) if training else image, found["label"]

    auto = tf.data.AUTOTUNE
    data = tf.data.TFRecordDataset(files).repeat().shuffle(SHUFFLE_BUFFER)
    data = data.map(
        lambda record: decode(tf.io.parse_single_example(record, features)), auto, False
    )
    return iter(data.batch(BATCH, drop_remainder=True).prefetch(auto))


def dali(files: list[str], training: bool, antialias: bool) -> Batches:
    from nvidia.dali import fn, math, pipeline_def, tfrecord, types

    features = {
        "image": tfrecord.FixedLenFeature((), tfrecord.string, ""),
        "label": tfrecord.FixedLenFeature((), tfrecord.int64, 0),
    }

    @pipeline_def(batch_size=BATCH, num_threads=CORES, device_id=None)
    def pipeline() -> Any:
        found = fn.readers.tfrecord(
            path=files,
            index_path=list(map(text_index, files)),
            features=features,
            random_shuffle=True,
            initial_fill=SHUFFLE_BUFFER,
        )
        if training:
            image = fn.decoders.image_random_crop(
                found["image"], random_area=AREA, random_aspect_ratio=RATIO, num_attempts=10
            )
        else:
            shape = fn.peek_image_shape(found["image"], dtype=types.FLOAT)
            side = FRACTION * math.min(shape[0], shape[1])
            image = fn.decoders.image_crop(found["image"], crop_h=side, crop_w=side)
        # A negative width mirrors the image, which spares a pass.
        width = SIZE * (1 - 2.0 * fn.random.coin_flip()) if training else SIZE
        return fn.resize(image, resize_x=width, resize_y=SIZE, antialias=antialias), found["label"]

    pipe = pipeline()
    pipe.build()
    while True:
        images, labels = pipe.run()
        yield images.as_tensor(), labels.as_tensor()


@dataclass(frozen=True)
class Pipeline:
    make: Callable[[list[str], bool], Batches]
    is_peer: bool = False
    engine: str = "native"


PIPELINES = {
    "tf.data": Pipeline(partial(tf_data, antialias=True), is_peer=True),
    "tf.data, no antialiasing": Pipeline(partial(tf_data, antialias=False), is_peer=True),
    "DALI": Pipeline(partial(dali, antialias=True), is_peer=True),
    "DALI, no antialiasing": Pipeline(partial(dali, antialias=False), is_peer=True),
    "Loader, shuffled": Pipeline(ours),
    "DataLoader, shuffled, 2 workers": Pipeline(partial(ours, workers=CORES)),
    "reference engine": Pipeline(ours, engine="python"),
}
