import base64
import io
import sys
from pathlib import Path

import av
import numpy
import PIL.Image
import pytest

import torchrec_io as tio
from tests.images import encoded
from tests.sounds import samples, sound
from tests.support import FIXTURES, example, plain, strings, write
from torchrec_io.cli import main

PIXELS = numpy.arange(48, dtype="u1").reshape(4, 4, 3)


def mp4():
    with av.open(out := io.BytesIO(), "w", format="mp4") as container:
        stream = container.add_stream("mpeg4", width=16, height=16)
        frame = av.VideoFrame.from_ndarray(numpy.zeros((16, 16, 3), "u1"))
        container.mux(stream.encode(frame) + stream.encode())
    return out.getvalue()


KINDS = {
    "WAV sound": sound(900, format="WAV"),
    "FLAC sound": sound(900),
    "Ogg sound": sound(900, format="OGG"),
    "MP3 sound": sound(900, format="MP3"),
    "mp4 file": mp4(),
    "base64 JPEG image": base64.urlsafe_b64encode(encoded(PIXELS, "JPEG")).rstrip(b"="),
    "base64 PNG image": b"data:image/png;base64," + base64.b64encode(encoded(PIXELS, "PNG")),
    "base64 WEBP image": base64.b64encode(encoded(PIXELS, "WEBP")),
    "base64 GIF image": base64.b64encode(encoded(PIXELS, "GIF")),
    "WEBP image": encoded(PIXELS, "WEBP"),
}


@pytest.fixture
def output(capsys):
    def output(*arguments, status=0):
        assert main(list(map(str, arguments))) == status
        return "".join(capsys.readouterr())

    return output


def suggested(text):
    exec(text[text.index("\nfeatures = ") :], namespace := {"tio": tio})
    return namespace["features"]


@pytest.mark.parametrize("kind", KINDS)
def test_head_and_inspect_name_a_file_by_its_content(tmp_path, output, kind):
    path = write(tmp_path / "a", [example(x=strings(KINDS[kind]))] * 2)
    assert f"<{kind}, {len(KINDS[kind]):,} bytes>" in output("head", path)
    assert f"{kind}s, " in output("inspect", path)


def test_bytes_that_only_begin_like_a_file_get_no_name(tmp_path, output):
    values = [start + bytes(range(130, 230)) for start in (b"BM", b"RIFF", b"\xff\xfb\x90", b"ID3")]
    assert (
        output("head", write(tmp_path / "a", [example(x=strings(*values))])).count(" bytes: ") == 4
    )


def test_inspect_suggests_specs_that_decode(tmp_path, output):
    flac, png = KINDS["FLAC sound"], KINDS["base64 PNG image"]
    context = {"a": strings(flac), "b": strings(flac, flac), "c": strings(png), "d": strings(mp4())}
    path = write(tmp_path / "a", [example(context, lists={"a": [strings(flac)]})])
    text, expected = output("inspect", path), samples(flac).tolist()
    from_base64, from_mp4 = (line[4:] for line in text.splitlines() if line.startswith("#   "))
    assert from_mp4 == "tio.Encoded(decode)"
    names = {"tio": tio, "numpy": numpy, "PIL": PIL, "io": io, "base64": base64}
    sample = plain(tio.TFRecordDataset(path, suggested(text) | {"c": eval(from_base64, names)})[0])
    assert (sample["a"], sample["b"]) == (expected, [expected] * 2)
    assert (sample["feature_lists/a"], sample["c"]) == ([expected], PIXELS.tolist())
    assert tio.infer_features(path)["a"] == tio.Fixed(bytes)


def test_bare_sounds_are_recognised(tmp_path, output):
    path = write(tmp_path / "a", [KINDS["WAV sound"]])
    assert suggested(output("inspect", path)) == tio.Audio()
    with pytest.raises(tio.FeatureError, match=r"bare WAV sound pass features=Audio\(\)"):
        tio.TFRecordDataset(path)[0]


def test_inspect_suggests_audio_for_a_tfds_folder(output):
    assert "features={'audio': tio.Audio()}" in output("inspect", FIXTURES / "tfds/audio")


def test_verify_decodes_sounds(tmp_path, output):
    sounds = [KINDS["FLAC sound"], KINDS["WAV sound"][:-9], KINDS["MP3 sound"], b"?"]
    path = write(tmp_path / "a", [example(x=strings(each)) for each in sounds])
    first, second, _, last = output("verify", path, "--decode", status=1).splitlines()
    assert "record 1 " in first and "cut short" in first and "record 3 " in second
    assert last == "Decoded 0 images, 2 sounds and 0 serialized tensors."


def test_only_decoding_needs_the_extra(tmp_path, output, monkeypatch):
    path = write(tmp_path / "a", [example(x=strings(KINDS["FLAC sound"]))])
    monkeypatch.setitem(sys.modules, "soundfile", None)
    assert "'x': tio.Audio()," in output("inspect", path)
    assert "torchrec_io[audio]" in output("verify", path, "--decode", status=2)


def test_inspect_counts_late_values_that_are_no_sounds(run):
    values = [KINDS["WAV sound"]] * 1100 + [b"", b"nonsense"]
    write(Path("data"), [example(speech=strings(value)) for value in values])
    assert "; 2 bad" in run("inspect", "data")


@pytest.mark.parametrize("last", [0.5, 3])
def test_the_boxes_that_inspect_suggests_read_every_record(run, last):
    with tio.TFRecordWriter("data") as writer:
        for edge in (0.25, float(last)):
            box = {"ymin": 0.0, "xmin": 0.0, "ymax": edge, "xmax": edge}
            writer.write({"image": encoded(PIXELS, "PNG")} | {f"bbox/{k}": box[k] for k in box})
    boxes = eval(run("inspect", "data").splitlines()[-1].lstrip("# "))
    batch = tio.TFRecordDataset("data", {"image": tio.Image(), "boxes": boxes})[:]
    assert batch["boxes"][1].tolist() == [[0, 0, *[2 if last < 1 else 3] * 2]]
