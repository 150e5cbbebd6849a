"""Each test meets an error, and then does what it says."""

import bz2
import gzip
import io
import lzma
import re
import shutil
import tarfile
import zipfile

import numpy as np
import PIL.Image
import pytest

import torchrec_io as tio
from tests.support import (
    FIXTURES,
    ID,
    example,
    field,
    flip,
    floats,
    framed,
    ids,
    ints,
    numbered,
    plain,
    strings,
    write,
)
from torchrec_io.cli import main

pytestmark = pytest.mark.filterwarnings("error")


def message_of(action, *arguments, **options):
    with pytest.raises((tio.TFRecordError, OSError, ValueError, TypeError)) as caught:
        action(*arguments, **options)
    return str(caught.value)


def read(files, features, **options):
    return plain(tio.TFRecordDataset(files, features, **options)[:])


def pasted(code):
    return eval(code, {name: getattr(tio, name) for name in tio.__all__})


def png(pixels, dtype=np.uint8):
    out = io.BytesIO()
    PIL.Image.fromarray(np.array(pixels, dtype)).save(out, "PNG")
    return out.getvalue()


TENSOR = b"\x08\x04" + field(2, field(2, b"\x08\x02")) + field(4, b"\1\2")
F, V, R = tio.Fixed, tio.VarLen, tio.Raw


@pytest.mark.parametrize(
    ("stored", "spec", "advice", "advised", "expected"),
    [
        ([floats(1.5)], F("int64"), "Read it as float32", F("float32"), [1.5]),
        ([ints(2)], F(bytes), "Read it as int64", F("int64"), [2]),
        ([strings(b"a")], V("int64"), "Read it as bytes", V(bytes), [[b"a"]]),
        ([ints(300)], F("uint8"), "Read it as int64", F("int64"), [300]),
        ([strings(b"\xff")], F(str), "Read it as bytes", F(bytes), [b"\xff"]),
        ([ints(1), ints(1, 2)], F("int64"), "use VarLen", V("int64"), [[1], [1, 2]]),
        ([ints(1), b""], F("int64"), "Pass default=", F("int64", default=7), [1, 7]),
        ([b""], R("uint8", 2), "Pass default=", R("uint8", 2, default=7), [[7, 7]]),
        ([b""], tio.Image("L"), "Pass default=", tio.Image("L", default=7), [[[[7]]]]),
        ([strings(b"\1\2")], R("float32", 2), "would fit uint8", R("uint8", 2), [[1, 2]]),
        ([strings(png([[5]]))], R("uint8", 1000), "use Image", tio.Image("L"), [[[[5]]]]),
        (
            [strings(png([[300]], np.uint16))],
            tio.Image("P"),
            "I;16",
            tio.Image("I;16"),
            [[[[300]]]],
        ),
        (
            [strings(b"\1"), strings(b"\1\2")],
            R("uint8"),
            "pad=",
            R("uint8", pad=0),
            [[1, 0], [1, 2]],
        ),
        (
            [strings(b"\1"), strings(b"\1\2")],
            R("uint8"),
            "stack=False",
            R("uint8", stack=False),
            [[1], [1, 2]],
        ),
    ],
)
def test_the_advised_spec_reads_the_feature(tmp_path, stored, spec, advice, advised, expected):
    path = write(tmp_path / "a", [example(x=feature) for feature in stored])
    assert advice in message_of(read, path, {"x": spec})
    assert read(path, {"x": advised}) == {"x": expected}


@pytest.mark.parametrize(
    ("values", "spec", "expected"),
    [
        ([b"\1", b"\2", b"\3", b"\4"], R("uint8", (2, 2)), [1, 2, 3, 4]),
        ([b"\1\2", b"\3\4"], R("uint8", (2, 2)), [[1, 2], [3, 4]]),
        ([b"\1\2", b"\3\4"], R("uint8", 2), [[1, 2], [3, 4]]),
        ([b"\0\1", b"\0\2"], R("int16", 2, byteorder="big"), [1, 2]),
        ([png([[1]]), png([[2]])], tio.Image("L"), [[[[1]]], [[[2]]]]),
        ([TENSOR] * 2, tio.SerializedTensor("uint8"), [[1, 2]] * 2),
        ([b"a", b"b"], tio.Hash(1), [0, 0]),
    ],
)
def test_the_varlen_that_is_advised_can_be_pasted(tmp_path, values, spec, expected):
    path = write(tmp_path / "a", [example(x=strings(*values))])
    advised = re.search(r"Use (VarLen\(.*\))", message_of(read, path, {"x": spec}))[1]
    assert read(path, {"x": pasted(advised)}) == {"x": [expected]}


@pytest.mark.parametrize(
    ("payloads", "features", "advised", "expected"),
    [
        ([png([[5]])], ID, "Image()", [[[[5]]] * 3]),
        ([TENSOR], ID, "SerializedTensor()", [[1, 2]]),
        ([b"\xff\xff"], ID, "bytes", [b"\xff\xff"]),
        ([b"\xff\xff"], None, "bytes", [b"\xff\xff"]),
    ],
)
def test_the_advised_features_read_the_records(tmp_path, payloads, features, advised, expected):
    path = write(tmp_path / "a", payloads)
    assert f"features={advised}" in message_of(read, path, features)
    assert read(path, pasted(advised)) == expected


def test_names_and_lists(tmp_path):
    path = write(tmp_path / "a", [example({"label": ints(1)}, {"moves": [ints(2)]})])
    meant = re.search(r'mean "(\w+)"', message_of(read, path, {"lable": F("int64")}))[1]
    assert read(path, {meant: F("int64")}) == {"label": [1]}
    assert "with FeatureList" in message_of(read, path, {"moves": F("int64")})
    assert read(path, {"moves": tio.FeatureList(F("int64"))}) == {"moves": [[2]]}


def test_mixed_kinds(tmp_path):
    path = write(tmp_path / "a", [example(x=ints(1)), example(x=floats(0.5))])
    assert "features=None" in message_of(tio.infer_features, path)
    assert read(path, None) == {"x": [[1], [0.5]]}


def test_a_large_record(tmp_path):
    path = write(tmp_path / "a", [bytes(100)])
    assert "Raise max_record_bytes" in message_of(read, path, bytes, max_record_bytes=99)
    assert read(path, bytes, max_record_bytes=100) == [bytes(100)]


@pytest.mark.parametrize("position", [3, 20])
def test_damage(tmp_path, capsys, position):
    (path,) = numbered(tmp_path, [3])
    flip(path, position)
    advice = message_of(read, path, ID)
    assert 'TFRecordStream(on_error="skip")' in advice and "torchrec-io verify" in advice
    with pytest.warns(UserWarning):
        assert ids(tio.TFRecordStream(path, ID, on_error="skip")) == [1, 2]
    assert main(["verify", str(path)]) == 1 and "record 0" in capsys.readouterr().out


def test_files_that_were_rewritten(tmp_path):
    tio.build_index(numbered(tmp_path, [3]))
    dataset = tio.TFRecordDataset(tmp_path, ID)
    write(tmp_path / "part-00000", [example(id=ints(9))] * 9)
    assert "Create the dataset again" in message_of(dataset.__getitem__, 0)
    with pytest.warns(UserWarning, match="Run build_index again"):
        tio.TFRecordDataset(tmp_path, ID)
    tio.build_index(tmp_path)
    assert read(tmp_path, ID) == {"id": [9] * 9}


@pytest.mark.parametrize("library", [bz2, lzma, gzip])
def test_decompressing(tmp_path, library):
    path = tmp_path / "a"
    path.write_bytes(library.compress(gzip.compress(framed(b"x"))))
    assert "Decompress it first" in message_of(read, path, bytes)
    path.write_bytes(library.decompress(path.read_bytes()))
    assert read(path, bytes) == [b"x"]


@pytest.mark.parametrize("kind", ["zip", "tar", "gztar"])
def test_unpacking(tmp_path, kind):
    write(tmp_path / "in/a", [b"x"])
    archive = shutil.make_archive(tmp_path / "all", kind, tmp_path / "in")
    assert "Unpack it first" in message_of(read, archive, bytes)
    if kind == "zip":
        with zipfile.ZipFile(archive) as file:
            file.extractall(tmp_path / "out")
    else:
        with tarfile.open(archive) as file:
            write(tmp_path / "out/a", []).write_bytes(file.extractfile("./a").read())
    assert read(tmp_path / "out", bytes) == [b"x"]


@pytest.mark.parametrize("broken", ["dataset_info.json", "features.json", "*-train*-00000-of-*"])
def test_tfds_folders(tmp_path, broken):
    folder = shutil.copytree(FIXTURES / "tfds/splits", tmp_path / "d") / "1.0.0"
    assert "from_tfds" in message_of(read, folder.parent, None)
    total = len(tio.TFRecordDataset.from_tfds(folder.parent, "test"))
    next(folder.glob(broken)).write_bytes(b"{" if "json" in broken else b"")
    assert "without from_tfds" in message_of(tio.TFRecordDataset.from_tfds, folder, "train")
    assert len(tio.TFRecordDataset(folder / "*-test*")) == total


@pytest.mark.parametrize(
    ("spec", "value", "advice", "advised", "given"),
    [
        (F("float64"), 0.1, "Raw('float64')", R("float64", ()), 0.1),
        (F("float32"), 2**24 + 1, "integer spec", F("int64"), 2**24 + 1),
        (R("uint8", default=1), [], "Leave out default=", R("uint8"), []),
        (V("int64"), np.ma.array([1, 2], mask=[0, 1]), "filled", V("int64"), [1, 0]),
    ],
)
def test_writing(tmp_path, spec, value, advice, advised, given):
    with tio.TFRecordWriter(tmp_path / "a", {"x": spec}) as writer:
        assert advice in message_of(writer.write, {"x": value})
    with tio.TFRecordWriter(tmp_path / "a", {"x": advised}) as writer:
        writer.write({"x": given})
    assert read(tmp_path / "a", {"x": advised}) == {"x": [given]}
