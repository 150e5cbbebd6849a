"""Boxes, masks and frames land where they should on the sheet."""

import io
import shutil
from pathlib import Path

import numpy as np
import PIL.Image
import pytest

from tests.support import FIXTURES, example, floats, ints, strings, write

SIDE, LEFT, STEP = 192, 6, 198


def png(pixels, dtype=np.uint8):
    out = io.BytesIO()
    PIL.Image.fromarray(np.asarray(pixels, dtype)).save(out, "PNG")
    return out.getvalue()


BLACK = strings(png(np.zeros((96, 96, 3))))


def cell(column=0):
    left = LEFT + column * STEP
    return np.asarray(PIL.Image.open("contact-sheet.png"))[LEFT : LEFT + SIDE, left : left + SIDE]


def extent(pixels):
    """Return the left, top, right and bottom of what is not black, in eighths."""
    rows, columns = np.nonzero(pixels.any(axis=2))
    return [round(n * 8 / SIDE) for n in (columns.min(), rows.min(), columns.max(), rows.max())]


def corners(make, *values):
    names = (f"image/object/bbox/{name}" for name in ("xmin", "ymin", "xmax", "ymax"))
    return dict(zip(names, map(make, values), strict=True))


@pytest.mark.parametrize(
    "boxes",
    [
        corners(floats, 0.125, 0.25, 0.5, 0.875) | {"image/object/class/text": strings(b"cat")},
        corners(ints, 12, 24, 48, 84),
        {"objects/bbox": floats(0.25, 0.125, 0.875, 0.5), "objects/label": ints(3)},
    ],
)
def test_boxes_are_drawn_in_place(run, tmp_path, boxes):
    path = write(tmp_path / "a", [example(boxes, image=BLACK)])
    assert "with 1 box," in run("show", path)
    assert extent(cell()) == [1, 2, 4, 7] and not cell()[100, 60].any()
    assert "box" not in run("show", path, "--plain") and not cell().any()


def test_boxes_that_make_no_sense_are_left_out(run, tmp_path):
    odd = corners(floats, np.nan, 0, 1, 1) | {"bbox": floats(1, 2, 3), "xmin": floats(0)}
    assert run("show", write(tmp_path / "a", [example(odd, image=BLACK)]), "--json")["boxes"] == 0


@pytest.mark.parametrize("form", ["ids", "instances", "raw", "deep", "colours"])
def test_a_mask_gives_each_id_its_colour(run, tmp_path, form):
    ids = np.zeros((96, 96), np.uint8)
    ids[24:48, 12:48], ids[48:84, 12:48] = 1, 2
    values = {"ids": [png(ids)], "instances": [png(ids == 1), png(ids == 2)], "raw": [bytes(ids)]}
    values["deep"] = [png(ids * np.uint16(256), np.uint16)]
    values["colours"] = [png(np.dstack([ids == 1, ids == 2, 0 * ids]) * 255)]
    path = write(tmp_path / "a", [example(annotation=strings(*values[form]), photo=BLACK)])
    report = run("show", path, "--json", *["--mask", "annotation"] * (form == "raw"))
    assert (report["feature"], report["mask"]) == ("photo", "annotation")
    assert extent(cell()) == [1, 2, 4, 7] and (cell()[60, 60] != cell()[120, 60]).any()


@pytest.mark.parametrize("is_list", [False, True])
def test_an_episode_is_a_row_of_evenly_spaced_frames(run, tmp_path, is_list):
    frames = [png(np.full((4, 4, 3), 10 * step)) for step in range(9)]
    payload = example({"steps/image": strings(*frames)})
    if is_list:
        payload = example({}, {"image": list(map(strings, frames))})
    report = run("show", write(tmp_path / "a", [payload] * 2), "--frames", 3, "--json")
    assert (report["frames"], report["images"]) == ([[0, 4, 8]] * 2, 6)
    assert [cell(column)[9, 9, 0] for column in range(3)] == [0, 40, 80]


def test_pixels_stored_as_one_value_each_are_one_image(run, tmp_path):
    path = write(tmp_path / "a", [example(image=strings(*[b"\1", b"\2", b"\3"] * 16))])
    assert "Drew 1 image" in run("show", path, "--feature", "image", "--shape", "4,4,3")
    assert cell()[9, 9].tolist() == [1, 2, 3]


def test_captions_use_the_class_names_of_a_tfds_folder(run, tmp_path):
    folder = FIXTURES / "tfds/bbox"
    names = (folder / "1.0.0/objects-label.labels.txt").read_text("utf-8").splitlines()
    stored = run("head", folder, "--json")
    payloads = [example(image=BLACK, **{"objects/label": ints(2)})] * len(stored)
    write(shutil.copytree(folder, tmp_path / "d") / stored[0]["file"].split("bbox/")[1], payloads)
    assert set(run("show", "d", "--json")["captions"]) == {names[2]}


@pytest.mark.parametrize("no_data", [-9999, 3.4e38, -3.4e38, np.nan, -np.inf, 0])
def test_a_no_data_value_does_not_hide_the_rest(run, no_data):
    heights = np.tile(np.linspace(1000, 1001, 96, dtype="f4"), (96, 1))
    heights[:64] = no_data
    write(Path("data"), [example(dem=strings(heights.tobytes()), height=ints(96), width=ints(96))])
    run("show", "data")
    assert abs(cell()[-1, :, 0] - np.linspace(0, 255, SIDE)).max() < 3


def test_a_mask_that_does_not_fit_is_a_warning_and_a_missing_one_is_not(run):
    write(Path("data"), [example(image=BLACK, m=ints(1, 2)), example(image=BLACK), example()])
    out = run("show", "data", "--mask", "m")
    assert out.count("warning") == 1 and "record 0 (byte 0): the mask 'm' is no image" in out
    assert 'Drew 2 images of "image" in' in out


def test_a_mask_that_cannot_be_decoded_is_a_warning(run):
    cut = png(np.random.default_rng(0).integers(0, 9, (96, 96)))[:-500]
    write(Path("data"), [example(image=BLACK, mask=strings(cut))])
    out = run("show", "data")
    assert 'record 0 (byte 0): feature "mask" holds' in out and "cannot be decoded" in out
    assert 'Drew 1 image of "image" in' in out


def test_without_an_image_the_error_names_the_features(run):
    write(Path("data"), [example(id=ints(1), text=strings(b"words"))])
    assert run("show", "data", status=1) == (
        "torchrec-io: error: data, record 0 (byte 0): none of ['id', 'text'] looks like an image. "
        "Name it with --feature, and describe raw pixels with --shape and --dtype.\n"
    )
