"""The commands, on a few bad images among good ones, and on records that are one bare value."""

import io
import re

import numpy as np
import PIL.Image
import pytest

import torchrec_io as tio
from tests.cli.test_cli import RED_OVER_BLUE, pasted, png
from tests.support import example, field, flip, ints, strings, write


def encoded(file_format):
    noise = np.random.default_rng(0).integers(0, 256, (32, 32, 3), np.uint8)
    PIL.Image.fromarray(noise).save(out := io.BytesIO(), file_format)
    return out.getvalue()


JPEG, PNG = encoded("JPEG"), encoded("PNG")
BAD = {0: b"<html>", 5: JPEG[:-200], 6: JPEG[:40], 9: PNG[:-300]}
SCRAMBLED = PNG[:100] + bytes(50) + PNG[150:]  # Its header and its ending are sound.
DIMS = b"".join(field(2, bytes([8, size])) for size in RED_OVER_BLUE.shape)
TENSOR = b"\x08\x04" + field(2, DIMS) + field(4, RED_OVER_BLUE.tobytes())


def photos(path, bad, count=16):
    values = [bad.get(n, JPEG) for n in range(count)]
    others = {"a_mask": strings(png()), "label": ints(7), "name": strings(b"BMW")}
    return write(path, [example(others, image=strings(value)) for value in values])


def records_named(text):
    return [int(number) for number in re.findall(r", record (\d+) \(byte", text)]


def test_inspect_names_bad_images_and_still_prints_an_image_spec(run, tmp_path):
    path = photos(tmp_path / "data", BAD)
    text = run("inspect", path)
    assert "JPEG/PNG images, RGB, 32x32; 4 bad" in text
    assert records_named(text) == list(BAD)
    assert pasted(text)["image"] == tio.Image()
    (bad,) = run("inspect", path, "--json")["bad_images"]
    assert (bad["feature"], bad["count"], bad["first"][1]["file"]) == ("image", 4, str(path))
    with pytest.warns(UserWarning, match="on_error") as warned:
        assert tio.infer_features(path) == pasted(text)
    assert records_named(str(warned[0].message)) == list(BAD)


def test_inspect_names_only_the_first_of_many(run, tmp_path):
    text = run("inspect", photos(tmp_path / "data", dict.fromkeys(range(3, 40), b""), 100))
    assert records_named(text) == list(range(3, 13))
    assert "first 10 of 37" in text


@pytest.mark.filterwarnings("error")
def test_bytes_after_an_image_are_no_damage_and_a_few_images_make_no_image_feature(tmp_path):
    payloads = [
        example(a=strings(JPEG + b"\0"), b=strings(b"\xff" if n else PNG)) for n in range(4)
    ]
    features = tio.infer_features(write(tmp_path / "data", payloads))
    assert features == {"a": tio.Image(), "b": tio.Fixed(bytes)}


def test_a_bad_frame_is_traced_to_its_record(run, tmp_path):
    frames = [[JPEG] * 3, [], [JPEG, JPEG, b"x"], [JPEG]]
    payloads = [example(a=strings(*f), lists={"b": list(map(strings, f))}) for f in frames]
    path = write(tmp_path / "data", payloads)
    assert records_named(run("inspect", path)) == [2, 2]
    text = run("verify", path, "--decode", status=1)
    assert records_named(text) == [2, 2]
    assert 'feature list "b" at value 2 is no encoded image' in text


def test_show_crosses_out_bad_images_even_the_first(run, tmp_path):
    text = run("show", photos(tmp_path / "data", BAD))
    assert records_named(text) == list(BAD)
    assert 'Drew 12 images of "image", with the masks of "a_mask",' in text
    assert "in contact-sheet.png, and a cross for 4 bad" in text
    sheet = PIL.Image.open(tmp_path / "contact-sheet.png")
    centres = [(102 + n % 4 * 198, 102 + n // 4 * 216) for n in range(16)]
    assert [n for n in range(16) if sheet.getpixel(centres[n]) == (255, 0, 0)] == list(BAD)


def test_show_fails_if_it_can_draw_nothing(run, tmp_path):
    path = write(tmp_path / "data", [example(image=strings(JPEG[:-200]))] * 2)
    assert "JPEG image that cannot be decoded" in run("show", path, "--feature", "image", status=1)
    assert "no feature 'photo'" in run("show", path, "--feature", "photo", status=1)
    assert "no Example" in run("show", write(tmp_path / "other", [b"plain text"]), status=1)
    assert not (tmp_path / "contact-sheet.png").exists()


def test_verify_decodes_only_when_asked(run, tmp_path, engine):
    paths = [photos(tmp_path / "a", BAD | {12: SCRAMBLED, 13: b""}), photos(tmp_path / "b", {}, 3)]
    assert "19 sound records, no damage" in run("verify", *paths)
    flip(paths[0], -6)
    files = run("verify", *paths, "--decode", "--json", status=1)["files"]
    assert [damage["record"] for damage in files[0]["damage"]] == [*BAD, 12, 13, 15]
    assert [file["records"] for file in files] == [9, 3]
    assert [file["decoded"]["images"] for file in files] == [9 + 15, 6]
    assert "no damage.\nDecoded 6 images and 0 serialized" in run("verify", paths[1], "--decode")


def test_verify_decodes_tensors_and_images_that_turn_up_late(run, tmp_path):
    payloads = [example(x=strings(TENSOR))] * 70
    payloads += [example(x=strings(TENSOR[:-1])), example(late=strings(JPEG[:-200]))]
    text = run("verify", write(tmp_path / "data", payloads), "--decode", status=1)
    assert records_named(text) == [70, 71]
    assert "70 serialized tensors" in text


@pytest.mark.parametrize(
    ("payload", "spec"),
    [(png(), tio.Image()), (TENSOR, tio.SerializedTensor("uint8", (16, 16, 3)))],
    ids=["image", "tensor"],
)
def test_bare_values_are_recognised(run, tmp_path, payload, spec):
    path = write(tmp_path / "data", [payload] * 3)
    assert pasted(run("inspect", path)) == spec
    assert run("show", path) == "Drew 3 images in contact-sheet.png\n"
    sheet = PIL.Image.open(tmp_path / "contact-sheet.png")
    assert [sheet.getpixel((100, y)) for y in (50, 150)] == [(255, 0, 0), (0, 0, 255)]
    with pytest.raises(tio.FeatureError, match=rf"features={type(spec).__name__}\(\)"):
        tio.infer_features(path)
    write(path, [payload, payload[:-30], payload, b""])
    assert records_named(run("verify", path, "--decode", status=1)) == [1, 3]


def test_bad_bare_images_are_named(run, tmp_path):
    path = write(tmp_path / "data", [BAD.get(n, JPEG) for n in range(16)])
    for command in ("inspect", "show"):
        assert records_named(text := run(command, path)) == list(BAD)
        assert "Fixed(bytes)" not in text
