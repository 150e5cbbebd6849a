"""We decode every image that TensorFlow does, to the same channels and nearly the same pixels."""

import itertools

import numpy as np
import PIL.Image
import tensorflow as tf

import torchrec_io as tio
from tests.images import chunk, dataset, encoded, noise, png

MODES = [(tf.uint8, n, mode) for n, mode in enumerate([None, "L", "LA", "RGB", "RGBA"])]
MODES += [(tf.uint16, n, mode) for n, mode in enumerate(["I;16", "LA;16", "RGB;16", "RGBA;16"], 1)]


def kinds_of_image():
    rng, images = np.random.default_rng(0), {}
    for channels, depth in [*itertools.product((1, 2, 3, 4), (8, 16)), (1, 1), (1, 2), (1, 4)]:
        samples = rng.integers(1 << depth, size=(5, 7, channels))
        images[f"PNG {channels}x{depth}"] = png(samples, depth)
        if channels % 2:
            clear = chunk(b"tRNS", samples[0, 0].astype(">u2").tobytes())
            images[f"PNG {channels}x{depth}, one colour clear"] = png(samples, depth, clear)
    for depth in (1, 4, 8):
        ids, palette = (
            rng.integers(1 << depth, size=(5, 7, 1)),
            chunk(b"PLTE", bytes(noise(3 << depth))),
        )
        images[f"PNG palette {depth}"] = png(ids, depth, palette, palette=True)
        images[f"PNG palette {depth}, alpha"] = png(
            ids, depth, palette, chunk(b"tRNS", b"\0\x80"), palette=True
        )
    for mode, options in itertools.product(
        ["L", "RGB", "CMYK"], [{}, {"subsampling": 0}, {"subsampling": 1}, {"progressive": True}]
    ):
        images[f"JPEG {mode} {options}"] = encoded(
            noise(37, 45, len(mode)).squeeze(), mode=mode, **options
        )
    cmyk = PIL.Image.frombytes("CMYK", (9, 8), bytes(noise(8, 9, 4)))
    images["JPEG with black"] = encoded(cmyk)
    images["JPEG CMYK, not Adobe's"] = encoded(cmyk).replace(b"Adobe", b"Other")
    images["JPEG without an end"] = encoded(noise(37, 45, 3))[:-2]
    for channels in (1, 3, 4):
        images[f"BMP {channels}"] = encoded(noise(5, 7, channels).squeeze(), "BMP")
        images[f"WebP {channels}"] = encoded(
            noise(5, 7, channels).squeeze(), "WEBP", lossless=True, exact=True
        )
    images["GIF"] = encoded(noise(5, 7, 3), "GIF")
    return images


def compare_images(folder):
    compared = 0
    for (name, content), (dtype, channels, mode) in itertools.product(
        kinds_of_image().items(), MODES
    ):
        try:
            if name.startswith("JPEG"):
                theirs = tf.io.decode_jpeg(content, channels, dct_method="INTEGER_ACCURATE")
                theirs = tf.cast(theirs, dtype) * (257 if dtype == tf.uint16 else 1)
            else:
                theirs = tf.io.decode_image(content, channels, dtype, expand_animations=False)
        except (tf.errors.InvalidArgumentError, ValueError):
            continue
        ours = dataset(folder, tio.Image(mode), content)[0]["x"].numpy().transpose(1, 2, 0)
        assert ours.shape == theirs.shape, (name, mode)
        levels = abs(ours.astype(int) - theirs.numpy()) / (257 if dtype == tf.uint16 else 1)
        if name.startswith("PNG") and name[-1] in "124":  # TensorFlow's opaque is not 255 there.
            levels = levels[..., :3]
        # It rounds down where it turns a PNG gray, or widens a BMP or a GIF.
        rounds = channels == 1 if name.startswith("PNG") else dtype == tf.uint16
        assert levels.max() <= (rounds and not name.startswith("JPEG")), (name, mode)
        compared += 1
    assert compared > 200
