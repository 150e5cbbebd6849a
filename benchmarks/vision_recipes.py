"""Detection and multi-crop, as each library does them best.

Every pipeline is endless. Detection gives uint8 images, their boxes in pixels, and the boxes'
classes. Multi-crop gives eight uint8 views, and then the labels.
"""

from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np

from .contenders import CORES, text_index
from .imagenet import RATIO, SHUFFLE_BUFFER, Batches

DETECTION, MULTI_CROP = "detection", "multi-crop"
BATCH = {DETECTION: 16, MULTI_CROP: 64}

SIZE, JITTER, BOXES = 640, (0.1, 2.0), 7
SCENE_SIZES = [(640, 480)] * 3 + [(640, 427), (480, 640), (640, 426), (612, 612)]
SIDES = [f"image/object/bbox/{side}" for side in ("xmin", "ymin", "xmax", "ymax")]
CLASSES = "image/object/class/label"

VIEWS = [(224, (0.4, 1.0))] * 2 + [(96, (0.05, 0.4))] * 6
"""Each view's size, and the range of its share of the image's area."""


def objects(number: int) -> dict[str, Any]:
    """Return a record's boxes and classes. Its first class is its own number."""
    corners = np.sort(np.random.default_rng(number).random((2, 2, BOXES)), axis=0).reshape(4, -1)
    return {CLASSES: number + np.arange(BOXES), **dict(zip(SIDES, corners, strict=True))}


def ours(files: list[str], workload: str) -> Batches:
    import torchrec_io as tio

    if workload == DETECTION:
        features = {
            "image": tio.Image(size=SIZE, crop=tio.Crop.fit(JITTER, flip=True)),
            "boxes": tio.Boxes("image", key=SIDES, order="xyxy", pad=0),
            CLASSES: tio.VarLen("int64", pad=0),
        }
    else:
        features = {
            f"view {n}": tio.Image(
                size=size, crop=tio.Crop.random(area, flip=True, group=n), key="image"
            )
            for n, (size, area) in enumerate(VIEWS)
        }
        features["label"] = tio.Fixed("int64")
    dataset = tio.TFRecordDataset(files, features)
    loader = tio.Loader(dataset, BATCH[workload], shuffle=True, threads=CORES)
    while True:
        for batch in loader:
            yield tuple(x.permute(0, 2, 3, 1) if x.ndim == 4 else x for x in batch.values())


def tf_data(files: list[str], workload: str, antialias: bool) -> Batches:
    import tensorflow as tf

    def resize(image: Any, size: Any) -> Any:
        # Antialiasing takes a slower kernel, and changes nothing where an image is enlarged.
        if antialias and tf.reduce_any(tf.shape(image)[:2] > size):
            return tf.cast(tf.image.resize(image, size, antialias=True), tf.uint8)
        return tf.cast(tf.image.resize(image, size), tf.uint8)

    def jitter(record: Any) -> tuple[Any, ...]:
        lists = dict.fromkeys(SIDES, tf.float32) | {CLASSES: tf.int64}
        features = {key: tf.io.FixedLenSequenceFeature((), lists[key], True) for key in lists}
        features["image"] = tf.io.FixedLenFeature((), tf.string)
        found = tf.io.parse_single_example(record, features)
        # Only the part that will show is decoded and resized. Pairs are (y, x).
        whole = tf.cast(tf.image.extract_jpeg_shape(found["image"])[:2], tf.float32)
        factor = SIZE / tf.reduce_max(whole) * tf.random.uniform((), *JITTER)
        shown = tf.minimum(tf.round(whole * factor), SIZE)
        part = tf.minimum(tf.round(SIZE / factor), whole)
        corner = tf.round(tf.random.uniform([2]) * (whole - part))
        window = tf.cast(tf.concat([corner, part], 0), tf.int32)
        image = tf.image.decode_and_crop_jpeg(found["image"], window, channels=3)
        boxes = tf.reshape(tf.stack([found[side] for side in SIDES], 1), [-1, 2, 2])
        boxes = tf.clip_by_value((boxes * whole[::-1] - corner[::-1]) / part[::-1], 0, 1)
        if tf.random.uniform(()) < 0.5:
            image = tf.reverse(image, [1])
            boxes = tf.stack([1 - boxes[:, ::-1, 0], boxes[..., 1]], 2)
        image = resize(image, tf.cast(shown, tf.int32))
        # Padding whole rows of bytes is quicker than padding pixels.
        rows = tf.reshape(image, [tf.shape(image)[0], -1])
        rows = tf.pad(rows, tf.stack([[0, 0], [SIZE, 3 * SIZE] - tf.shape(rows)], 1))
        boxes = tf.reshape(boxes * shown[::-1], [-1, 4])
        return tf.reshape(rows, [SIZE, SIZE, 3]), boxes, found[CLASSES]

    def multi_crop(record: Any) -> tuple[Any, ...]:
        features = {
            "image": tf.io.FixedLenFeature((), tf.string),
            "label": tf.io.FixedLenFeature((), tf.int64),
        }
        found = tf.io.parse_single_example(record, features)
        image, views = tf.image.decode_jpeg(found["image"], channels=3), []
        for size, area in VIEWS:
            corner, part, _ = tf.image.sample_distorted_bounding_box(
                tf.shape(image),
                tf.zeros([1, 0, 4]),
                min_object_covered=0,
                aspect_ratio_range=RATIO,
                area_range=area,
                max_attempts=10,
                use_image_if_no_bounding_boxes=True,
            )
            view = resize(tf.slice(image, corner, part), (size, size))
            views.append(tf.image.random_flip_left_right(view))
        return *views, found["label"]

    auto = tf.data.AUTOTUNE
    data = tf.data.TFRecordDataset(files).repeat().shuffle(SHUFFLE_BUFFER)
    data = data.map(jitter if workload == DETECTION else multi_crop, auto, False)
    return iter(data.batch(BATCH[workload], drop_remainder=True).prefetch(auto))


def dali(files: list[str], workload: str, antialias: bool) -> Batches:
    from nvidia.dali import fn, math, pipeline_def, tfrecord, types

    def read(features: dict[str, Any]) -> Any:
        return fn.readers.tfrecord(
            path=files,
            index_path=list(map(text_index, files)),
            features=features | {"image": tfrecord.FixedLenFeature((), tfrecord.string, "")},
            random_shuffle=True,
            initial_fill=SHUFFLE_BUFFER,
        )

    def resize(image: Any, height: Any, width: Any, flip: Any, **part: Any) -> Any:
        width = width * (1 - 2.0 * flip)  # A negative width mirrors the image, which spares a pass.
        return fn.resize(image, resize_x=width, resize_y=height, antialias=antialias, **part)

    def jitter() -> tuple[Any, ...]:
        features = dict.fromkeys(SIDES, tfrecord.VarLenFeature(tfrecord.float32, 0.0))
        found = read(features | {CLASSES: tfrecord.VarLenFeature(tfrecord.int64, 0)})
        # Only the part that will show is decoded and resized. Pairs are (y, x).
        whole = fn.peek_image_shape(found["image"], dtype=types.FLOAT)[:2]
        factor = SIZE / math.max(whole[0], whole[1]) * fn.random.uniform(range=JITTER)
        shown = math.min(math.floor(whole * factor + 0.5), SIZE)
        part = math.min(math.floor(SIZE / factor + 0.5), whole)
        corner = math.floor(fn.random.uniform(range=(0, 1), shape=2) * (whole - part) + 0.5)
        start, shape = (fn.cast(pair, dtype=types.INT32) for pair in (corner, part))
        image = fn.decoders.image_slice(found["image"], start=start, shape=shape, axes=(0, 1))
        flip = fn.random.coin_flip()
        image = fn.pad(resize(image, shown[0], shown[1], flip), axes=(0, 1), shape=(SIZE, SIZE))
        boxes = fn.reshape(fn.stack(*(found[side] for side in SIDES), axis=1), shape=(-1, 2, 2))
        boxes = math.clamp((boxes * whole[::-1] - corner[::-1]) / part[::-1], 0, 1)
        boxes = fn.bb_flip(fn.reshape(boxes, shape=(-1, 4)), ltrb=True, horizontal=flip)
        return image, boxes * fn.cat(shown[::-1], shown[::-1]), found[CLASSES]

    def multi_crop() -> tuple[Any, ...]:
        found = read({"label": tfrecord.FixedLenFeature((), tfrecord.int64, 0)})
        image, views = fn.decoders.image(found["image"]), []
        whole = fn.peek_image_shape(found["image"])
        for size, area in VIEWS:
            box = fn.random_crop_generator(whole, random_area=area, random_aspect_ratio=RATIO)
            corner, part = (fn.cast(pair, dtype=types.FLOAT) for pair in box)
            flip = fn.random.coin_flip()
            views.append(resize(image, size, size, flip, roi_start=corner, roi_end=corner + part))
        return *views, found["label"]

    define = pipeline_def(jitter if workload == DETECTION else multi_crop)
    pipe = define(batch_size=BATCH[workload], num_threads=CORES, device_id=None)
    pipe.build()
    while True:
        yield tuple(output.as_tensor() for output in pipe.run())


OURS = "Loader, shuffled"
PIPELINES: dict[str, Callable[[list[str], str], Batches]] = {
    "tf.data": partial(tf_data, antialias=True),
    "tf.data, no antialiasing": partial(tf_data, antialias=False),
    "DALI": partial(dali, antialias=True),
    "DALI, no antialiasing": partial(dali, antialias=False),
    OURS: ours,
}
