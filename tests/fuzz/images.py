"""The image target of fuzz.py: sound and damaged images, through every option of both engines."""

import ctypes
import io
import os
import re

import numpy as np
import PIL.Image
import PIL.ImageFile

import torchrec_io as tio
from torchrec_io.codec.images import _native
from torchrec_io.codec.interface import Misfit
from torchrec_io.features.spec import Context

PIL.Image.MAX_IMAGE_PIXELS = 1 << 18  # A damaged header must not make a case slow.
PIL.ImageFile.MAXBLOCK = 1 << 20  # Noise can overflow the encoder's usual buffer.
allocated = getattr(ctypes.CDLL(None), "__sanitizer_get_current_allocated_bytes", lambda: 0)


def without_leaks(function):
    """Call it twice, since NumPy keeps a note of each array that it has lent out."""

    def checked(data, jobs, *rest):
        original = jobs.copy()
        function(data, jobs, *rest)
        jobs[...] = original
        before = allocated()
        function(data, jobs, *rest)
        assert allocated() - before <= 32, "it leaks"  # `before` itself takes that much.

    return checked


for name in ("read_headers", "decode", "resize"):
    setattr(_native, name, without_leaks(getattr(_native, name)))


def side(rng):
    return rng.choice([1, 2, 8, 16, 17, 33, rng.randint(1, 70), rng.randint(1, 200)])


def sound(rng):
    mode = rng.choice(["RGB"] * 6 + ["L", "L", "CMYK", "RGBA", "LA"])
    size = side(rng), side(rng)
    coarse = [max(1, length // rng.choice([1, 1, 4, 50])) for length in size]
    noise = rng.randbytes(coarse[0] * coarse[1] * len(mode))
    image, out = PIL.Image.frombytes(mode, coarse, noise).resize(size), io.BytesIO()
    if mode.endswith("A"):
        image.save(out, "PNG")
        return out.getvalue()
    options = {"progressive": True}, {"optimize": True}, {"restart_marker_blocks": 2}, {}, {}
    quality, subsampling = rng.choice([5, 75, 95, 100]), rng.randint(0, 2)
    image.save(out, "JPEG", quality=quality, subsampling=subsampling, **rng.choice(options))
    return out.getvalue()


def damaged(rng, encoded, mutate):
    markers = [found.end() for found in re.finditer(rb"\xff[\xc0-\xc4\xda-\xdd]", encoded)]
    if markers and rng.random() < 0.4:  # Sizes, sampling factors, tables and scans.
        at = rng.choice(markers) + rng.randint(-1, 18)
        byte = rng.choice([0, 1, 2, 0x11, 0x12, 0x14, 0x24, 0x31, 0x42, 0xC9, rng.randrange(256)])
        return encoded[:at] + bytes([byte]) + encoded[at + 1 :]
    if rng.random() < 0.2:
        return encoded[: rng.randrange(len(encoded))] + rng.choice([b"", b"\xff\xd9"])
    return mutate(encoded)


def any_spec(rng):
    size = rng.choice([None, *[(side(rng), side(rng))] * 5])
    crops = None, tio.Crop.center(0.6), *[tio.Crop.random((0.001, 1), (0.1, 10), flip=True)] * 3
    return tio.Image(
        rng.choice(["RGB", "RGB", "L", "LA", "RGBA", None]),
        size=size,
        crop=size and rng.choice(crops),
        resample=rng.choice(["nearest", "bilinear", "bicubic", "lanczos"]),
        channels_last=rng.random() < 0.5,
        draft=rng.random() < 0.3,
    )


def case(rng, mutate):
    is_sound = rng.random() < 0.3
    encoded = sound(rng) if is_sound else damaged(rng, sound(rng), mutate)
    spec, keys = any_spec(rng), np.array([rng.getrandbits(64)], np.uint64)
    data, spans = np.frombuffer(encoded, np.uint8).copy(), np.array([[0, len(encoded)]])
    _native.use_avx2(rng.random() < 0.6)
    found = []
    for engine in ("native", "python"):
        os.environ["TORCHREC_IO_ENGINE"] = engine
        try:
            found.append(spec._decode_blobs(data, spans, Context(np.empty, lambda: keys)))
        except Misfit as misfit:
            assert misfit.undecodable and not is_sound, misfit.problem
    # The engines may disagree on a damaged JPEG: one stops at the box's last row, and each notices
    # some damage that the other cannot.
    assert not is_sound or np.array_equal(*found), spec
    return len(found) == 2
