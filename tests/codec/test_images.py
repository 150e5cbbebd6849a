"""Pixels, against Pillow's own decode, crop and resize; and damaged images."""

import itertools
import re
import shutil
import subprocess
import zlib

import numpy as np
import PIL.Image
import PIL.ImageFile
import pytest

from tests.images import chunk, encoded, needs_pillow_13, noise, pillow, png
from tests.support import python
from torchrec_io.codec import images
from torchrec_io.codec.images.table import FILTERS, Style
from torchrec_io.codec.interface import Misfit

END = b"\xff\xd9"
SIZES = [(1, 1), (2, 3), (7, 1), (17, 33), (48, 19), (75, 130)]
KINDS = {
    "4:4:4": {"subsampling": 0, "quality": 100},
    "4:2:2": {"subsampling": 1, "optimize": True},
    "4:2:0": {"subsampling": 2, "quality": 20},
    "progressive": {"progressive": True},
    "restarts": {"restart_marker_blocks": 1},
    "progressive restarts": {"progressive": True, "restart_marker_blocks": 2},
    "RGB": {"keep_rgb": True},
    "gray": {"mode": "L"},
    "CMYK": {"mode": "CMYK"},
    "PNG": {"file_format": "PNG"},
}
needs_cjpeg = pytest.mark.skipif(not shutil.which("cjpeg"), reason="needs libjpeg-turbo's cjpeg")


@pytest.fixture(params=["AVX2", "portable", "Pillow"])
def kernels(request, monkeypatch):
    monkeypatch.setenv("TORCHREC_IO_ENGINE", "python" if request.param == "Pillow" else "native")
    if request.param == "Pillow":
        yield request.param
        return
    native = pytest.importorskip("torchrec_io.codec.images._native")
    if native.use_avx2(request.param == "AVX2") != (request.param == "AVX2"):
        pytest.skip("the CPU has no AVX2")
    yield request.param
    native.use_avx2(True)


def decode(contents, size=None, boxes=None, resample="bilinear", channels=3, **options):
    """Return `[H, W, C]` for each image. A box is left, top, width, height and flip."""
    options = {"channels_last": False, "draft": False} | options
    style = Style(channels, False, False, size, resample, **options)
    ends = np.cumsum([0, *map(len, contents)])
    data, spans = np.frombuffer(b"".join(contents), np.uint8), np.stack([ends[:-1], ends[1:]], 1)
    view = images.View(data, spans, np.arange(len(spans)), style)
    rows = np.array(boxes).T
    view.place([rows[:2], rows[2:4], rows[4]] if boxes else [], np.empty)
    images.decode([view])
    return [each.transpose(1, 2, 0) for each in view.pixels()]


def cjpeg(pixels, *options):
    command, source = ["cjpeg", *options], encoded(pixels, "PPM")
    return subprocess.run(command, input=source, capture_output=True, check=True).stdout


def boxes_in(height, width, rng):
    """The whole, its corners, and some at random."""
    yield from [(0, 0, width, height, 0), (0, 0, 1, 1, 0), (width - 1, height - 1, 1, 1, 1)]
    for flip in (0, 1, 0, 1):
        (left, right), (top, bottom) = (sorted(rng.integers(n, size=2)) for n in (width, height))
        yield left, top, right + 1 - left, bottom + 1 - top, flip


def check_boxes(content, mode, rng):
    whole = pillow(content).convert(mode)
    boxes = list(boxes_in(whole.height, whole.width, rng))
    for resample, size in zip(
        FILTERS, rng.permutation([(5, 3), (40, 33), (9, 70), (1, 1)]), strict=True
    ):
        size, is_last = tuple(size.tolist()), bool(rng.integers(2))
        found = decode(
            [content] * len(boxes), size, boxes, resample, len(mode), channels_last=is_last
        )
        for (left, top, width, height, flip), pixels in zip(boxes, found, strict=True):
            part = whole.crop((left, top, left + width, top + height))
            expected = np.atleast_3d(
                part.resize(size[::-1], PIL.Image.Resampling[resample.upper()])
            )
            assert np.array_equal(pixels, expected[:, ::-1] if flip else expected)


@needs_pillow_13
@pytest.mark.parametrize("kind", KINDS)
def test_a_box_has_the_pixels_of_pillows_decode_crop_and_resize(kernels, kind):
    rng = np.random.default_rng(list(KINDS).index(kind))
    for size in SIZES:
        check_boxes(encoded(noise(*size, 3), **KINDS[kind]), "RGB", rng)


@needs_pillow_13
@pytest.mark.parametrize("mode", ["L", "LA", "RGBA"])
def test_so_has_each_number_of_channels(kernels, mode):
    rng = np.random.default_rng(0)
    check_boxes(encoded(noise(45, 70, 4), "PNG"), mode, rng)
    check_boxes(encoded(noise(45, 70)), mode, rng)


@needs_pillow_13
@needs_cjpeg
@pytest.mark.parametrize("sampling", ["1x2", "4x1", "4x2", "2x4", "3x1", "2x2,2x1,1x2", "1x1,2x2"])
def test_so_have_rare_samplings_and_arithmetic_coding(kernels, sampling):
    rng = np.random.default_rng(0)
    for options in ([], ["-arithmetic"]):
        content = cjpeg(noise(70, 150, 3), "-sample", sampling, *options)
        check_boxes(content, "RGB", rng)
        (half := pillow(content)).draft(None, (75, 35))
        (found,) = decode([content], (20, 20), [(80, 20, 40, 40, 0)], draft=True)
        assert np.array_equal(found, half.crop((40, 10, 60, 30)))


@pytest.mark.parametrize("channels_last", [False, True])
def test_whole_images_of_mixed_kinds_and_sizes_have_pillows_pixels(kernels, channels_last):
    kinds = [options for kind, options in KINDS.items() if kind != "CMYK"]
    contents = [encoded(noise(*size, 3), **kind) for size, kind in itertools.product(SIZES, kinds)]
    for content, pixels in zip(
        contents, decode(contents, channels_last=channels_last), strict=True
    ):
        assert np.array_equal(pixels, pillow(content).convert("RGB"))


@pytest.mark.parametrize(("size", "shrink"), [(16, 8), (17, 4), (64, 2), (65, 1)])
def test_draft_decodes_at_the_smallest_scale_that_covers_the_size(kernels, size, shrink):
    content = encoded(noise(128, 200, 3))
    (small := pillow(content)).draft(None, (200 // shrink, 128 // shrink))
    expected = small.resize((size, size), PIL.Image.Resampling.BILINEAR)
    assert np.array_equal(decode([content], (size, size), draft=True)[0], expected)


def test_a_drafts_box_lies_where_the_full_ones_does(kernels):
    y, x = np.mgrid[:251, :253]
    content = encoded(np.dstack([x, y, x]).astype(np.uint8), quality=100, subsampling=0)
    boxes = [(7, 15, 170, 165, 0), (90, 81, 163, 170, 1)]
    full, draft = (np.array(decode([content] * 2, (20, 20), boxes, draft=d)) for d in (False, True))
    assert 0 < abs(full.astype(int) - draft)[:, 1:-1, 1:-1].mean() < 0.6


def test_sides_that_are_too_long_for_the_extension_are_resized_too(kernels):
    wide, small = (encoded(noise(1, width, 3), "PNG") for width in (70_000, 9))
    for contents, width in [([wide, small], 5), ([small, encoded(noise(1, 9, 3))], 70_000)]:
        for content, found in zip(contents, decode(contents, (1, width)), strict=True):
            expected = pillow(content).resize((width, 1), PIL.Image.Resampling.BILINEAR)
            assert np.array_equal(found, expected)


def test_our_huffman_decoder_is_for_large_images_and_only_if_it_agrees(monkeypatch):
    native = pytest.importorskip("torchrec_io.codec.images._native")
    monkeypatch.setenv("TORCHREC_IO_ENGINE", "native")
    contents, real, chosen = [encoded(noise(64, n, 3)) for n in (64, 65)], native.decode, []

    def spy(data, jobs, outs):
        real(data, jobs, outs)
        chosen.append(jobs["own_huffman"].tolist())
        outs[0][-1] ^= bool(is_broken and jobs["own_huffman"].any())

    monkeypatch.setattr(native, "decode", spy)
    for is_broken in (True, False):
        images._own_huffman_agrees.cache_clear()
        chosen.clear()
        for _ in range(2):
            assert np.array_equal(decode(contents)[1], pillow(contents[1]))
        assert chosen == [[0], [1], *[[0, not is_broken]] * 2]


def test_ordinary_jpegs_never_reach_pillow(monkeypatch):
    pytest.importorskip("torchrec_io.codec.images._native")
    monkeypatch.setenv("TORCHREC_IO_ENGINE", "native")
    kinds = [options for kind, options in KINDS.items() if kind not in ("CMYK", "PNG")]
    contents = [encoded(noise(70, 80, 3), **kind) for kind in kinds]
    monkeypatch.delattr(PIL.Image, "open")
    assert len(decode(contents)) == len(decode(contents, (8, 8), draft=True)) == len(kinds)


@pytest.mark.parametrize("kind", KINDS)
def test_a_cut_image_is_an_error_even_if_its_box_is_above_the_cut(kernels, kind, capfd):
    content = encoded(noise(40, 24, 3), **KINDS[kind])
    last = len(content) - (30 if kind == "PNG" else 1)
    for cut in [*range(0, last, last // 40), last]:
        with pytest.raises(Misfit) as caught:
            decode([content, content[:cut]], (2, 2), [(0, 0, 2, 2, 0)] * 2)
        assert caught.value.row == 1
    assert capfd.readouterr().err == ""


@pytest.mark.parametrize("height", [40, 96], ids=["small", "large"])
@pytest.mark.parametrize("kind", [kind for kind in KINDS if kind != "PNG"])
def test_missing_data_before_an_end_marker_is_never_painted_gray(kernels, kind, height, capfd):
    content = encoded(noise(height, 48, 3), **KINDS[kind])
    scan = content.rindex(b"\xff\xda")
    restarts = [found.start() for found in re.finditer(rb"\xff[\xd0-\xd7]", content[scan:])]
    middle = (len(content) - scan) // 2
    broken = [content[: scan + cut] + END for cut in (20, middle, *restarts[-2:])]
    broken.append(content[: scan + middle] + b"\xff\xd5" + content[scan + middle :])
    if restarts:
        broken.append(content[: scan + restarts[0]] + content[scan + restarts[1] :])
    for each in broken:
        with pytest.raises(Misfit, match="cannot be decoded"):
            decode([each])
    assert capfd.readouterr().err == ""


@needs_cjpeg
@pytest.mark.parametrize("options", [[], ["-arithmetic"]])
@pytest.mark.parametrize("script", ["0; 1; 2;", "0 1; 2;", "0: 0 0 0 0; 1: 0 0 0 0; 2: 0 0 0 0;"])
def test_a_channel_without_a_scan_is_never_painted_gray(kernels, tmp_path, script, options):
    (tmp_path / "scans").write_text(script)
    content = cjpeg(noise(24, 24, 3), "-scans", tmp_path / "scans", *options)
    assert np.array_equal(decode([content])[0], pillow(content))
    for channels in (1, 3):
        with pytest.raises(Misfit, match="damaged or missing"):
            decode([content[: content.rindex(b"\xff\xda")] + END], channels=channels)


@needs_cjpeg
@pytest.mark.parametrize("options", [[], ["-progressive"], ["-restart", "1"]])
def test_arithmetic_coding_is_read_beyond_pillows_first_block(kernels, monkeypatch, options):
    monkeypatch.setattr(PIL.ImageFile, "MAXBLOCK", 1 << 16)  # Its default.
    pixels = noise(300, 300, 3)
    content = cjpeg(pixels, "-quality", "95", "-arithmetic", *options)
    assert len(content) > 1 << 16
    assert np.array_equal(decode([content])[0], pillow(cjpeg(pixels, "-quality", "95")))


@pytest.mark.parametrize("kind", ["4:2:0", "progressive restarts"])
def test_oddities_that_leave_the_pixels_whole_are_read(kernels, kind, capfd, recwarn):
    content = encoded(noise(60, 70, 3), **KINDS[kind])
    tables = content.index(b"\xff\xdb")
    odd = [
        content + b"\0trailing",
        content[:-2] + b"padding" + END,
        content[:-2] + b"\xff\xff" + END,
        content[:tables] + b"junk" + content[tables:],
        content[:tables]
        + b"\xff\xe1\0\x14Exif\0\0II*\0\x08\0\0\0\xff\xd9\xff\xff"
        + content[tables:],
        content.replace(b"JFIF\0\1", b"JFIF\0\7"),
    ]
    assert all(np.array_equal(pixels, pillow(content)) for pixels in decode(odd))
    assert (capfd.readouterr().err, recwarn.list) == ("", [])


def test_a_png_is_read_whatever_its_metadata(kernels):
    pixels = noise(3, 4, 3)
    large = chunk(b"zTXt", b"a\0\0" + zlib.compress(bytes(3_000_000)))
    odd = [png(pixels, 8, each) for each in (chunk(b"tEXt", b"a\0b", crc=1), large)]
    odd.append(png(pixels, 8)[:-12] + large + chunk(b"IEND", b""))
    assert all(np.array_equal(found, pixels) for found in decode(odd))


def test_endless_scans_are_refused(kernels):
    content = encoded(noise(16, 16), progressive=True)
    first = content.index(b"\xff\xda")
    scan = content[first : content.index(b"\xff\xc4", first)]
    with pytest.raises(Misfit, match="more than 100 scans"):
        decode([content[:first] + scan * 100 + content[first:]])


def test_pillows_switch_for_truncated_images_is_honoured(kernels, monkeypatch):
    monkeypatch.setattr(PIL.ImageFile, "LOAD_TRUNCATED_IMAGES", True)
    content = encoded(noise(64, 64, 3))
    for pixels in decode([content[:2000], content[:2000] + END]):
        assert np.array_equal(pixels[:8], np.asarray(pillow(content))[:8])


def test_the_pixel_limit_is_checked_before_memory_is_taken(kernels):
    content = bytearray(encoded(noise(8, 8, 3)))
    at = content.index(b"\xff\xc0") + 5
    content[at : at + 4] = (60_000).to_bytes(2) * 2
    style = Style(3, False, False, None, "bilinear", False, False)
    data, spans = np.frombuffer(content, np.uint8), np.array([[0, len(content)]])
    view = images.View(data, spans, np.arange(1), style)
    view.place([], lambda *_: pytest.fail("It allocated."))
    images.decode([view])
    with pytest.raises(Misfit, match="MAX_IMAGE_PIXELS"):
        view.pixels()


def test_the_extension_refuses_a_box_outside_its_image():
    pytest.importorskip("torchrec_io.codec.images._native")
    for box in [(5, 0, 4, 4, 0), (0, -1, 4, 4, 0), (0, 0, 0, 4, 0)]:
        with pytest.raises(ValueError, match="do not fit"), pytest.MonkeyPatch.context() as patch:
            patch.setenv("TORCHREC_IO_ENGINE", "native")
            decode([encoded(noise(8, 8, 3))], (2, 2), [box])


def test_without_the_extension_it_warns_once_at_the_first_jpeg(tmp_path):
    contents = encoded(noise(9, 9, 3), "PNG"), encoded(noise(9, 9, 3))
    for name, content in zip("ab", contents, strict=True):
        (tmp_path / name).write_bytes(content)
    script = """import sys, warnings
sys.modules["torchrec_io.codec.images._native"] = None
import numpy as np, torchrec_io as tio
warnings.simplefilter("always")
for index in (0, 1, 1):
    print("reading", index, file=sys.stderr)
    print(tio.Image(size=2)._decode_one(np.fromfile(sys.argv[1 + index], "u1")).tolist())"""
    done = python("-c", script, tmp_path / "a", tmp_path / "b", env={"TORCHREC_IO_ENGINE": ""})
    expected = [pixels.transpose(2, 0, 1).tolist() for pixels in decode(contents, (2, 2))]
    assert done.stdout.splitlines() == [str(expected[index]) for index in (0, 1, 1)]
    assert re.findall(r"reading \d|libjpeg-dev", done.stderr) == [
        *("reading 0", "reading 1", "libjpeg-dev", "reading 1")
    ]
