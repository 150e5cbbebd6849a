import io
import re
from pathlib import Path

import numpy as np
import PIL.Image
import pytest
from torch.utils.data import DataLoader

import torchrec_io as tio
from tests.support import (
    FIXTURES,
    example,
    flip,
    floats,
    framed,
    ints,
    numbered,
    python,
    strings,
    write,
)
from torchrec_io.cli import main

SPECS = FIXTURES / "specs-gzip.tfrecord"


def pasted(text):
    namespace = {"tio": tio}
    exec(text[text.rindex("\nfeatures = ") :], namespace)
    return namespace["features"]


def test_inspect_describes_files_and_features(run):
    report = run("inspect", SPECS, FIXTURES / "specs.tfrecord", "--json")
    assert (report["shards"], report["records"], report["compression"]) == (
        2,
        6,
        {"GZIP": 1, "none": 1},
    )
    features = {feature.pop("name"): feature for feature in report["features"]}
    assert features["tokens"] == {
        "kind": "int64_list",
        "values": [0, 4],
        "steps": None,
        "present": 4,
        "seems": None,
    }
    assert features["steps"]["steps"] == [1, 3]
    assert features["jpeg"]["seems"] == "JPEG images, RGB, 6x5"
    assert features["tensor/bool"]["seems"] == "serialized tensors, bool, 2x3"
    assert "the first 2 records" in run("inspect", SPECS, "--limit", 2)
    assert pasted(run("inspect", SPECS)) == tio.infer_features(SPECS)


@pytest.mark.filterwarnings("ignore:Only")
def test_the_printed_spec_reads_each_corpus_file(run, corpus_files):
    for path, expected in corpus_files.items():
        features = pasted(text := run("inspect", path))
        if expected["kind"] in ("Example", "SequenceExample"):
            assert set(features) == {
                *expected.get("features", ()),
                *expected.get("feature_lists", ()),
            }
        else:
            assert features is bytes, path
            assert "something else" in text
        batches = DataLoader(tio.TFRecordDataset(path, features), 1000)
        columns = (batch if features is bytes else next(iter(batch.values())) for batch in batches)
        assert sum(map(len, columns)) == expected["records"]


def test_text_from_files_stays_text(run, tmp_path):
    key = 'a": print(1), "\n\x1b[2J\\\u202e\''
    path = write(tmp_path / "x\x1b[1m", [example({key: strings(b"\x1b]0;title\x07", b"ok\n")})])
    flip(damaged := write(tmp_path / "y\x1b[1m", [b"x"]), -1)
    outputs = [
        run("inspect", path),
        run("head", path),
        run("show", path, status=1),
        run("verify", damaged, status=1),
    ]
    assert all(text.replace("\n", "").isprintable() for text in outputs)
    assert list(pasted(outputs[0])) == [key]


def test_head_shows_values(run, tmp_path):
    payload = example(
        n=ints(*range(20)),
        f=floats(0.5, float("nan")),
        s=strings(b"hi", b"\xff"),
        lists={"l": [b""]},
    )
    path = write(tmp_path / "data", [payload, b"other", b"unread"])
    assert run("head", path, "-n", 2).splitlines() == [
        f"{path}, record 0 (byte 0)",
        "  f: float_list[2] 0.5, 'nan'",
        "  n: int64_list[20] 0, 1, 2, 3, 4, 5, 6, 7, ...",
        "  s: bytes_list[2] 'hi', <1 byte: b'\\xff'>",
        "  l: 1 step",
        "    no kind",
        f"{path}, record 1 (byte {len(payload) + 16})",
        "  no Example: 'other'",
    ]
    assert run("head", path, "--json")[0]["features"]["s"]["values"] == ["hi", {"base64": "/w=="}]


RED_OVER_BLUE = np.repeat(np.uint8([[[255, 0, 0]], [[0, 0, 255]]]), 8, 0).repeat(16, 1)


def png():
    PIL.Image.fromarray(RED_OVER_BLUE).save(out := io.BytesIO(), "PNG")
    return out.getvalue()


@pytest.mark.parametrize(
    ("features", "options"),
    [
        ({"x": strings(png())}, []),
        ({"x": strings(RED_OVER_BLUE.tobytes()), "height": ints(16), "width": ints(16)}, []),
        (
            {"x": strings((RED_OVER_BLUE / 255).astype("f4").tobytes()), "shape": ints(16, 16, 3)},
            [],
        ),
        (
            {"x": strings(RED_OVER_BLUE.astype("i2").tobytes())},
            ["--shape", "16x16", "--dtype", "int16"],
        ),
        ({"x": floats(*RED_OVER_BLUE.flat), "n": ints(16)}, ["--feature", "x", "--shape", "n,n,3"]),
    ],
    ids=range(5),
)
def test_show_draws_encoded_and_raw_images_with_labels(run, tmp_path, features, options):
    path = write(tmp_path / "data", [example(features, label=strings(bytes([7]) + bytes(7)))] * 3)
    assert run("show", path, "--json", *options)["captions"] == ["7"] * 3
    sheet = PIL.Image.open(tmp_path / "contact-sheet.png")
    assert [sheet.getpixel((100, y)) for y in (50, 150)] == [(255, 0, 0), (0, 0, 255)]


def test_verify_lists_every_damaged_place(run, tmp_path):
    paths = [write(tmp_path / name, [b"12345678"] * 5) for name in "abc"]
    assert run("verify", *paths) == "3 files, 15 sound records, no damage.\n"
    flip(paths[0], 24)
    flip(paths[0], 3 * 24 + 14)
    paths[1].write_bytes(b"<html>Not found</html>")
    paths[2].write_bytes(framed(b"12345678", b"12345678")[:-1])
    files = run("verify", *paths, "--json", status=1)["files"]
    found = [[(damage["record"], damage["offset"]) for damage in file["damage"]] for file in files]
    assert found == [[(1, 24), (3, 72)], [(0, 0)], [(1, 24)]]
    assert [file["records"] for file in files] == [3, 0, 1]


def test_index_prebuilds_and_exports(run, tmp_path):
    numbered(tmp_path / "data", [3, 4])
    assert len(run("index", "data", "--json")["indexes"]) == 2
    assert len(tio.TFRecordStream("data")) == 7
    run("index", "data", "--format", "dali", "--directory", "text")
    assert len((tmp_path / "text/part-00001.idx").read_text().splitlines()) == 4
    write(tmp_path / "data/part-00001", [])
    assert "its index" in run("verify", "data", status=1)


@pytest.mark.parametrize("command", ["inspect", "head", "show", "verify", "index"])
def test_each_command_has_examples_and_fails_without_a_traceback(run, capsys, tmp_path, command):
    assert re.fullmatch(r"torchrec-io: error: No TFRecord.*\n", run(command, "nothing", status=2))
    (tmp_path / "zip").write_bytes(b"PK\3\4" + bytes(30))
    assert "ZIP" in run(command, "zip", status=1)
    with pytest.raises(SystemExit, match="0"):
        main([command, "--help"])
    assert f"  torchrec-io {command} " in capsys.readouterr().out


def test_it_does_not_import_torch():
    imports = python("-X", "importtime", "-m", "torchrec_io", "inspect", SPECS).stderr
    assert re.search(r"\| +numpy$", imports, re.MULTILINE)
    assert not re.search(r"\| +torch$", imports, re.MULTILINE)


@pytest.mark.parametrize(
    ("sides", "sizes", "guess"),
    [
        ([8, 8], [320, 320], "perhaps float32 (8, 10)"),
        ([8, 4], [320, 160], "perhaps float32 (None, 10)"),
        ([8, 8], [320, 160], "binary"),
        ([8] * 1500, [320] * 1499 + [321], "binary"),
    ],
)
def test_inspect_guesses_a_raw_layout_only_if_it_fits_every_record(run, sides, sizes, guess):
    pairs = zip(sides, sizes, strict=True)
    records = [example(v=strings(b"\xff" * n), height=ints(h), width=ints(10)) for h, n in pairs]
    write(Path("data"), records)
    assert guess in run("inspect", "data")


@pytest.mark.parametrize(("size", "guess"), [(80, "perhaps uint8 (8, 10)"), (240, "binary")])
def test_the_raw_values_of_one_record_must_agree_too(run, size, guess):
    values = strings(b"\xff" * 80, b"\xff" * size)
    write(Path("data"), [example(v=values, height=ints(8), width=ints(10))])
    assert guess in run("inspect", "data")
