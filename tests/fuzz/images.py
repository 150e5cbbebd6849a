"""The image target of fuzz.py: sound and damaged images, through every option of both engines."""

import contextlib
import ctypes
import io
import math
import os
import re

import numpy as np
import PIL.Image
import PIL.ImageFile

import torchrec_io as tio
from torchrec_io.codec import images
from torchrec_io.codec.images import View, _native
from torchrec_io.codec.interface import Misfit
from torchrec_io.features.image import decode_together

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
    return rng.choice([1, 2, 8, 16, 17, 33, rng.randint(1, 70), *rng.sample(range(1, 200), 2)])


def sound(rng, size):
    mode = rng.choice(["RGB"] * 6 + ["L", "L", "CMYK", "RGBA", "LA"])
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


CROPS = [None, tio.Crop.center(0.6), tio.Crop.fit(), *[tio.Crop.fit((0.01, 3), flip=True)] * 2]
CROPS += [tio.Crop.random((0.001, 1), (0.1, 10), flip=True, group=n) for n in (0, 0, 1, 2)]


def any_spec(rng):
    size = rng.choice([None, *[(side(rng), side(rng))] * 5])
    return tio.Image(
        rng.choice(["RGB", "RGB", "RGB", "L", "LA", "RGBA", None]),
        size=size,
        crop=size and rng.choice(CROPS),
        resample=rng.choice(["nearest", "bilinear", "bicubic", "lanczos"]),
        channels_last=rng.random() < 0.5,
        draft=rng.random() < 0.3,
        fill=rng.randrange(256),
    )


def views_of(contents, specs, seeds):
    """Return each spec's view of one sample's images, after one decode for all."""
    ends = np.cumsum([0, *map(len, contents)])
    data = np.frombuffer(b"".join(contents), np.uint8).copy()
    spans, owners = np.stack([ends[:-1], ends[1:]], 1), np.zeros(len(contents), int)
    views = [View(data, spans, owners, spec._style) for spec in specs]
    decode_together(list(zip(specs, views, strict=True)), lambda: seeds, np.empty)
    return views


def with_bad_job(rng, view):
    """Whatever its table says, the extension must refuse a job or stay within its buffers."""
    jobs = view.jobs.copy()
    jobs["view"], jobs["own_huffman"] = 0, 1
    columns = [column for name in jobs.dtype.names for column in np.atleast_2d(jobs[name].T)]
    column, row = rng.choice(columns), rng.randrange(len(jobs))
    odd = [np.nan, np.inf, 1e-9, 0.3] if column.dtype.kind == "f" else [2**63 - 1, -(2**63)]
    near = column[row] + rng.choice([-1, 1, 2])
    column[row] = rng.choice([*odd, -1, 0, 1, 65535, near, near, near])
    with contextlib.suppress(ValueError):
        _native.decode(view.data, jobs, (view.out,))


def case(rng, mutate):
    is_sound, size = rng.random() < 0.4, (side(rng), side(rng))
    contents = [sound(rng, size) if is_sound else damaged(rng, sound(rng, size), mutate)]
    if rng.random() < 0.3:  # A smaller mask, whose box has edges within pixels.
        factor = rng.uniform(0.05, 1)
        contents.append(sound(rng, [math.ceil(factor * length) for length in size]))
    specs = [any_spec(rng) for _ in range(rng.choice([1, 1, 2, 4]))]
    seeds = np.array([rng.getrandbits(64)], np.uint64)
    _native.use_avx2(rng.random() < 0.6)
    images._MAX_SMALL_PIXELS = rng.choice([0, 0, 1 << 12])  # Our Huffman decoder, on any size.
    found = []
    for engine in ("native", "python"):
        os.environ["TORCHREC_IO_ENGINE"] = engine
        views = views_of(contents, specs, seeds)
        try:
            found.append([image.tobytes() for view in views for image in view.pixels()])
        except Misfit as misfit:
            assert misfit.undecodable and not is_sound, misfit.problem
        with_bad_job(rng, views[0])
    # The engines may disagree on a damaged JPEG: one stops at the box's last row, and each notices
    # some damage that the other cannot.
    assert not is_sound or found[0] == found[1], specs
    return len(found) == 2
