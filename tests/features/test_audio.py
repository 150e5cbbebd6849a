import os
import pickle
import struct
import sys
import tracemalloc
from concurrent.futures import ThreadPoolExecutor
from itertools import islice

import numpy as np
import pytest
import soundfile
import soxr
import torch
from torch.utils.data import DataLoader

import torchrec_io as tio
from tests.sounds import samples, sound
from tests.support import example, ids, ints, open_files, plain, strings, write


def stored(folder, sounds):
    payloads = [example(id=ints(i), a=strings(s)) for i, s in enumerate(sounds)]
    return write(folder / "sounds", payloads)


def dataset(folder, sounds, spec, **options):
    return tio.TFRecordDataset(stored(folder, sounds), {"a": spec}, **options)


def offset_in(whole, part):
    """Return where `part` lies in `whole`, to within float32's rounding."""
    candidates = np.flatnonzero(abs(whole[: len(whole) - len(part) + 1] - part[0]) < 1e-5)
    (found,) = (at for at in candidates if abs(whole[at : at + len(part)] - part).max() < 1e-5)
    return found


@pytest.mark.parametrize(
    ("format", "subtype", "rate", "frames"),
    [
        ("WAV", "PCM_16", 8000, 9001),
        ("WAV", "FLOAT", 48000, 30_001),
        ("FLAC", "PCM_24", 44100, 50_001),
        ("OGG", "VORBIS", 22050, 700_001),
        ("OGG", "OPUS", 16000, 40_001),
        ("MP3", None, 16000, 60_001),
        ("MP3", None, 44100, 200_001),
    ],
)
def test_any_crop_is_that_part_of_what_soundfile_and_soxr_give(
    tmp_path, capfd, format, subtype, rate, frames
):
    path = stored(tmp_path, [encoded := sound(frames, rate, format, subtype)] * 8)
    for target in (None, 12_000):
        whole = soxr.resample(samples(encoded), rate, target) if target else samples(encoded)
        features = {
            crop: tio.Audio(max_length=6500, crop=crop, sample_rate=target, key="a")
            for crop in ("start", "center", "random")
        }
        features["a"] = tio.Audio(sample_rate=target)
        sounds = tio.TFRecordDataset(path, features)
        first = {name: value.numpy() for name, value in sounds[0].items()}
        np.testing.assert_allclose(first["a"], whole, atol=1e-6 * (format == "MP3"), strict=True)
        assert offset_in(whole, first["start"]) == 0
        assert offset_in(whole, first["center"]) == (len(whole) - 6500) // 2
        (batch,) = tio.Loader(tio.TFRecordDataset(path, {"r": features["random"]}), 8)
        assert {len(each) for each in batch["r"]} == {6500}
        assert len({offset_in(whole, each.numpy()) for each in batch["r"]}) > 5
        assert sounds.lengths("random").tolist() == [len(whole)] * 8
    assert not capfd.readouterr().err


def test_a_sound_that_cannot_seek_is_cropped_too(tmp_path):
    whole = samples(encoded := sound(9600, format="WAV", subtype="GSM610"))
    found = dataset(tmp_path, [encoded], tio.Audio(max_length=600, crop="center"))[0]["a"]
    assert found.tolist() == whole[4500:5100].tolist()


def test_a_random_crop_reaches_both_ends_and_pairs_stay_aligned(tmp_path):
    crop = {"max_length": 8, "crop": "random", "key": "a"}
    path = stored(tmp_path, [encoded := sound(10)] * 60)
    (batch,) = tio.Loader(
        tio.TFRecordDataset(path, {"x": tio.Audio(**crop), "y": tio.Audio(pad=0, **crop)}), 60
    )
    assert {offset_in(samples(encoded), each.numpy()) for each in batch["x"]} == {0, 1, 2}
    assert plain(batch["x"]) == plain(batch["y"])


def test_a_crop_does_not_decode_the_rest(tmp_path):
    damaged = bytearray(encoded := sound(200_000))
    damaged[3000:4000] = bytes(1000)
    found = dataset(tmp_path, [bytes(damaged)], tio.Audio(max_length=100, crop="center"))[0]["a"]
    assert found.tolist() == samples(encoded)[99_950:100_050].tolist()


def test_channels_are_averaged_kept_or_repeated(tmp_path):
    mono, stereo, three = sounds = [sound(50, channels=n) for n in (1, 2, 3)]
    averaged = dataset(tmp_path, sounds, tio.Audio())
    for sample, encoded in zip(averaged, sounds, strict=True):
        assert sample["a"].tolist() == samples(encoded).reshape(50, -1).mean(1).tolist()
    two = dataset(tmp_path, [mono, stereo, three], tio.Audio(channels=2))
    assert two[0]["a"].T.tolist() == [samples(mono).tolist()] * 2
    assert two[1]["a"].tolist() == samples(stereo).tolist()
    with pytest.raises(tio.FeatureError, match=r"record 2 .* 3 channels, not 2"):
        two[2]
    faster = dataset(tmp_path, [stereo], tio.Audio(channels=2, sample_rate=16_000))
    assert faster[0]["a"].tolist() == soxr.resample(samples(stereo), 8000, 16_000).tolist()


@pytest.mark.parametrize("transform", [None, lambda sample: {"a": sample["a"] + 0}])
@pytest.mark.parametrize("lengths", [(3, 5), (4, 4), (0, 2)])
def test_it_batches_as_a_varlen_does(tmp_path, lengths, transform):
    sounds = [sound(n, format="WAV") for n in lengths]
    expected = [samples(each).tolist() for each in sounds]
    for default in (None, []):
        ragged = dataset(tmp_path, sounds, tio.Audio(default=default), transform=transform)
        (batch,) = DataLoader(ragged, 2)
        assert isinstance(batch["a"], tio.Ragged) and plain(batch["a"]) == expected
    padded = dataset(tmp_path, sounds, tio.Audio(pad=-2), transform=transform)[:]["a"]
    assert padded.tolist() == [row + [-2] * (max(lengths) - len(row)) for row in expected]


def test_a_default_serves_for_a_missing_sound_and_its_length(tmp_path):
    for default, expected in (([], []), ([0.5, 1, 0], [0.5, 1]), (0, [0])):
        sounds = dataset(tmp_path, [b"", b"", sound(4)], tio.Audio(max_length=2, default=default))
        assert isinstance(sounds[:2]["a"], tio.Ragged)
        assert plain(sounds[:2]["a"]) == [expected] * 2
        assert sounds.lengths("a").tolist() == [np.size(default)] * 2 + [4]


def test_steps_hold_sounds_whole_or_in_windows(tmp_path):
    sounds = [sound(n) for n in (2, 3, 1)]
    one, two, three = (samples(each).tolist() for each in sounds)
    path = write(tmp_path / "a", [example(each=strings(*sounds), track=strings(sounds[1]))])
    features = {
        "each": tio.VarLen(tio.Audio()),
        "padded": tio.VarLen(tio.Audio(pad=9), key="each"),
        "own": tio.VarLen(tio.Audio(), key="each"),
        "track": tio.Audio(),
    }
    episodes = tio.TFRecordDataset(path, features)
    assert plain(episodes[0]["each"]) == [one, two, three]
    steps = tio.Steps(episodes, {"each": [0, 1], "padded": [0, 1]}, group=None, edge="zero")
    batch = plain(steps[[0, 2]])
    assert batch["each"] == [[one, two], [three, []]]
    assert batch["padded"][0] == [[*one, 9], two]
    assert (batch["own"], batch["track"]) == ([one, three], [two, two])


def test_lengths_come_from_headers_and_are_kept(tmp_path, monkeypatch):
    sounds = dataset(tmp_path, [sound(7), sound(300)[:-9]], tio.Audio(max_length=5))
    assert sounds.lengths("a").tolist() == [7, 300]
    monkeypatch.setattr(soundfile.SoundFile, "__init__", None)
    other = tio.TFRecordDataset(tmp_path / "sounds", {"a": tio.Audio(pad=0)})
    assert other.lengths("a").tolist() == [7, 300]


def test_random_crops_repeat_on_any_threads_workers_and_ranks_and_after_a_resume(tmp_path):
    spec = tio.Audio(max_length=4, crop="random", pad=0)
    sounds = dataset(tmp_path, [sound(900, seed=i) for i in range(12)], spec)

    def loader(**options):
        return tio.Loader(pickle.loads(pickle.dumps(sounds)), 2, shuffle=True, **options)

    def crops(batches):
        return [row for batch in batches for row in batch["a"].tolist()]

    sounds[0]  # Forked workers must not share what this thread decodes in.
    unbroken, stopped, resumed = loader(threads=1), loader(), loader()
    first, second = crops(unbroken), crops(unbroken)
    assert sorted(first) != sorted(second)
    assert crops(loader(threads=3)) == crops(loader(num_workers=2)) == first
    shares = [crops(loader(rank=rank, world_size=2)) for rank in range(2)]
    assert sorted(shares[0] + shares[1]) == sorted(first)
    before = crops(islice(stopped, 2))
    resumed.load_state_dict(stopped.state_dict())
    assert before + crops(resumed) + crops(resumed) == first + second


def test_a_stream_skips_four_bad_sounds_among_two_thousand(tmp_path):
    sounds = [good := sound(200, format="WAV")] * 2000
    bad = {0: b"", 700: good[:-50], 701: sound(9000)[:-900], 1999: b"not a sound at all"}
    path = stored(tmp_path, [bad.get(i, each) for i, each in enumerate(sounds)])
    features = {"id": tio.Fixed("int64"), "a": tio.Audio()}
    with pytest.warns(UserWarning, match="Skipped"):
        found = ids(tio.Loader(tio.TFRecordStream(path, features, on_error="skip"), 64))
    assert found == [i for i in range(2000) if i not in bad]


@pytest.mark.parametrize("format", ["WAV", "FLAC", "OGG", "MP3"])
def test_a_sound_that_is_cut_short_is_an_error_with_its_record(tmp_path, format):
    encoded = sound(60_000, format=format)
    sounds = dataset(tmp_path, [encoded, encoded[: len(encoded) * 3 // 4]], tio.Audio())
    with pytest.raises(tio.FeatureError, match=r'record 1 .*feature "a" holds (a|no) sound'):
        sounds[:]


@pytest.mark.parametrize("has_memfd", [True, False])
def test_good_and_bad_sounds_leave_no_file_open(tmp_path, monkeypatch, has_memfd):
    if not has_memfd:
        monkeypatch.delattr(os, "memfd_create", raising=False)
    good = [sound(n, format="WAV") for n in (900, 5)]
    sounds = dataset(tmp_path, [*good, b"", b"noise" * 9, good[0][:-9]], tio.Audio())

    def read_all():
        assert plain(sounds[:2]["a"]) == [samples(each).tolist() for each in good]
        for record in (2, 3, 4):
            with pytest.raises(tio.FeatureError, match=r"holds (a|no) sound"):
                sounds[record]

    read_all()
    before = open_files()
    with ThreadPoolExecutor(1) as pool:
        pool.submit(read_all).result()
    assert open_files() <= before


def test_a_wav_that_was_written_to_a_pipe_is_read_to_its_end(tmp_path):
    encoded = sound(100, format="WAV")
    piped = encoded[:4] + b"\xff" * 4 + encoded[8:40] + b"\xff" * 4 + encoded[44:]
    assert dataset(tmp_path, [piped], tio.Audio())[0]["a"].tolist() == samples(encoded).tolist()


def test_a_header_that_claims_too_much_takes_no_memory(tmp_path):
    flac, wav = sound(100), sound(30_000, format="WAV")
    long = flac[:22] + struct.pack(">I", 2**28 + 1) + flac[26:]
    slow, fast = (wav[:24] + struct.pack("<I", rate) + wav[28:] for rate in (1, 2**30))
    sounds = dataset(tmp_path, [long, slow, fast], tio.Audio(sample_rate=16_000))
    tracemalloc.start()
    try:
        for record in range(3):
            with pytest.raises(tio.FeatureError, match=r"header claims .* limit is 268,435,456"):
                sounds[record]
        assert tracemalloc.get_traced_memory()[1] < 50e6
    finally:
        tracemalloc.stop()
    with pytest.raises(tio.FeatureError, match="claims 268,435,457 samples"):
        sounds.lengths("a")


@pytest.mark.parametrize("library", ["soundfile", "soxr"])
def test_a_missing_library_names_the_extra(monkeypatch, library):
    monkeypatch.setitem(sys.modules, library, None)
    with pytest.raises(ImportError, match=rf"{library}: pip install 'torchrec_io\[audio\]'"):
        tio.Audio(sample_rate=8000)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"max_length": 2.5}, "max_length must be a positive integer"),
        ({"sample_rate": 0}, "sample_rate must be a positive integer"),
        ({"channels": None}, "channels must be a positive integer"),
        ({"crop": "end", "max_length": 1}, '"center" or "random"'),
        ({"crop": "random"}, "needs max_length"),
        ({"default": b"noise"}, "Bad default"),
        ({"stack": False}, "unexpected keyword"),
    ],
)
def test_bad_arguments_are_explained(options, message):
    with pytest.raises((TypeError, ValueError), match=message):
        tio.Audio(**options)


def test_the_writer_takes_only_encoded_sounds(tmp_path):
    with tio.TFRecordWriter(tmp_path / "bare", tio.Audio()) as writer:
        for value in (torch.zeros(3), b"noise"):
            with pytest.raises(tio.FeatureError, match="cannot write"):
                writer.write(value)
        writer.write(encoded := sound(9))
    found = tio.TFRecordDataset(writer.paths, tio.Audio())[0]
    assert found.tolist() == samples(encoded).tolist()
