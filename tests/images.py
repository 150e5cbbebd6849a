"""Encoded images for tests, among them kinds that Pillow cannot write."""

import io
import struct
import zlib

import numpy as np
import PIL.Image
import PIL.ImageFile
import pytest

import torchrec_io as tio
from tests.support import example, strings, write

PIL.ImageFile.MAXBLOCK = 1 << 20  # Noise can overflow the JPEG encoder's usual buffer.
# Earlier versions always resize the width first, which rounds and clips in another way.
needs_pillow_13 = pytest.mark.skipif(int(PIL.__version__.split(".")[0]) < 13, reason="Pillow < 13")


def noise(*shape, seed=0):
    return np.random.default_rng(seed).integers(256, size=shape, dtype=np.uint8)


def encoded(pixels, file_format="JPEG", mode=None, **options):
    image = pixels if isinstance(pixels, PIL.Image.Image) else PIL.Image.fromarray(pixels)
    (image.convert(mode) if mode else image).save(out := io.BytesIO(), file_format, **options)
    return out.getvalue()


def pillow(content):
    return PIL.Image.open(io.BytesIO(content))


def chunk(kind, data, crc=None):
    crc = zlib.crc32(kind + data) if crc is None else crc
    return struct.pack(">I", len(data)) + kind + data + struct.pack(">I", crc)


def png(samples, depth, *chunks, palette=False):
    """Write `[H, W, C]` samples of any depth, with `chunks` before them."""
    height, width, channels = samples.shape
    colour = 3 if palette else {1: 0, 2: 4, 3: 2, 4: 6}[channels]
    bits = samples.reshape(height, -1, 1).astype(np.int64) >> np.arange(depth)[::-1] & 1
    rows = b"".join(b"\0" + np.packbits(row.ravel()).tobytes() for row in bits)
    header = chunk(b"IHDR", struct.pack(">IIBBBBB", width, height, depth, colour, 0, 0, 0))
    end = chunk(b"IDAT", zlib.compress(rows)) + chunk(b"IEND", b"")
    return b"\x89PNG\r\n\x1a\n" + header + b"".join(chunks) + end


def dataset(folder, spec, *images):
    """Return a dataset with a record for each image, or for each list of them, under "x"."""
    values = [image if isinstance(image, list) else [image] for image in images]
    path = write(
        folder / f"images-{len(list(folder.iterdir()))}", [example(x=strings(*v)) for v in values]
    )
    return tio.TFRecordDataset(path, spec if isinstance(spec, dict) else {"x": spec})
