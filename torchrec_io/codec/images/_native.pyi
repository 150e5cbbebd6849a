"""The image extension. `jobs` is an array of `table.JOB`."""

from ..interface import Array

def read_headers(data: Array, jobs: Array, /) -> None:
    """Mark the JPEGs that `decode` takes as FOR_LIBJPEG, and fill in their sizes and channels."""

def decode(data: Array, jobs: Array, outs: tuple[Array, ...], /) -> None:
    """Do the jobs that are FOR_LIBJPEG, and mark each as DONE, DAMAGED or FOR_PILLOW.

    Each writes to `outs[view]`. Neighbours with the same bytes, scale and colour share a decode.
    """

def resize(pixels: Array, jobs: Array, out: Array, /) -> None:
    """Do one job whose image is decoded already, to uint8 `[H, W, C]`."""

def use_avx2(wanted: bool, /) -> bool:
    """Choose between the AVX2 and the portable kernels, and return whether it is AVX2."""
