import json
import shutil

import numpy as np
import pytest
import soxr

import torchrec_io as tio
from tests.sounds import samples, sound
from tests.support import FIXTURES, example, floats, ints, plain, strings, write

STORED = [[62], [19, 68], [75, 7, 37]]  # As TFDS reads the fixture.


def folder(tmp_path, value, **changes):
    """Return the fixture with another value in its records, and changes to its description."""
    copy = shutil.copytree(FIXTURES / "tfds/audio/1.0.0", tmp_path / "audio")
    schema = json.loads((copy / "features.json").read_text())
    schema["featuresDict"]["features"]["audio"]["audio"] |= changes
    (copy / "features.json").write_text(json.dumps(schema))
    write(copy / "audio-train.tfrecord-00000-of-00001", [example(audio=value)] * 3)
    return copy


def read(path, **options):
    return tio.TFRecordDataset.from_tfds(path, "train", features={"audio": tio.Audio(**options)})


def test_audio_reads_the_samples_that_tfds_stored():
    renamed = {"start": tio.Audio(max_length=2, pad=0, key="audio")}
    sounds = tio.TFRecordDataset.from_tfds(FIXTURES / "tfds/audio", "train", features=renamed)
    assert plain(sounds[:]["audio"]) == STORED
    assert (sounds[:]["start"] * 2**15).tolist() == [[62, 0], [19, 68], [75, 7]]
    assert sounds.lengths("start").tolist() == [1, 2, 3]


def test_stored_samples_are_mixed_and_resampled_from_the_stated_rate(tmp_path):
    stereo = samples(sound(500, channels=2))
    shape = {"dimensions": ["-1", "2"]}
    path = folder(tmp_path, floats(*stereo.ravel()), dtype="float32", shape=shape)
    expected = soxr.resample(stereo.mean(1), 8000, 16_000)
    assert np.array_equal(read(path, sample_rate=16_000)[0]["audio"], expected)


def test_audio_decodes_the_files_that_tfds_kept(tmp_path, recwarn):
    path = folder(tmp_path, strings(encoded := sound(50)), lazyDecode=True)
    assert read(path)[0]["audio"].tolist() == samples(encoded).tolist()
    assert not recwarn
    with pytest.warns(UserWarning, match=r"Audio\(\) in features="):
        assert tio.TFRecordDataset.from_tfds(path, "train")[0]["audio"] == [encoded]


def test_an_unknown_rate_or_depth_is_not_guessed(tmp_path):
    path = folder(tmp_path, ints(1, 2**15), sampleRate="-1")
    with pytest.raises(ValueError, match="states no sample rate"):
        read(path, sample_rate=8000)
    with pytest.raises(tio.FeatureError, match="over 16 bits"):
        read(path)[0]
