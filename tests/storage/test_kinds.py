import gzip
import struct

import pytest

import torchrec_io as tio
from tests.support import flip, framed, varint, write

RECORDS = framed(*[b"record"] * 9)
SNAPPY = varint(len(RECORDS)) + bytes([60 << 2, len(RECORDS) - 1]) + RECORDS  # One literal.
LZ4 = bytes([0xF0, len(RECORDS) - 15]) + RECORDS


def hadoop(block):
    return struct.pack(">II", len(RECORDS), len(block)) + block


@pytest.mark.parametrize(
    ("name", "content", "kind"),
    [
        ("part-00000", hadoop(SNAPPY), "Snappy"),
        ("x.snappy", struct.pack(">I", len(SNAPPY)) + SNAPPY, "Snappy"),
        ("x", b"\xff\x06\0\0sNaPpY\x01" + RECORDS, "Snappy"),
        ("x.tfrecord.lz4", hadoop(LZ4), "Hadoop's LZ4"),
        ("x", b"\x04\x22\x4d\x18\x60\x40\x82" + LZ4, "LZ4"),
        ("x", gzip.compress(gzip.compress(RECORDS, mtime=0), mtime=0), "GZIP once more"),
        ("x", b"Obj\x01\x04\x14avro.codec", "Avro"),
        ("x", b"0 22\n22 22\n44 22\n", "a text index"),
        ("cache.data-00000-of-00001", bytes(range(200, 250)), "tf.data cache"),
        ("00000000.snapshot", bytes(range(200, 250)), "tf.data.Dataset.save"),
    ],
)
def test_a_sound_file_of_another_kind_is_called_what_it_is(tmp_path, name, content, kind):
    (tmp_path / name).write_bytes(content)
    with pytest.raises(tio.CorruptRecordError, match=f"seems to be.*{kind}") as caught:
        list(tio.TFRecordStream(tmp_path, bytes, on_error="skip"))
    assert "Restore" not in str(caught.value)


def test_a_saved_tf_data_folder_is_called_what_it_is(tmp_path):
    for name in ("dataset_spec.pb", "snapshot.metadata", "123/00000000.shard/00000000.snapshot"):
        write(tmp_path / name, [b"x"])
    with pytest.raises(FileNotFoundError, match=r"tf\.data\.Dataset\.load"):
        tio.TFRecordDataset(tmp_path)


@pytest.mark.parametrize("size", [6, 256, 4096])
@pytest.mark.parametrize("position", range(12))
def test_a_damaged_first_header_is_still_damage(tmp_path, size, position):
    flip(write(tmp_path / "x", [bytes(size), b"next"]), position)
    with pytest.warns(UserWarning, match="fails its checksum"):
        assert list(tio.TFRecordStream(tmp_path, bytes, on_error="skip")) == [b"next"]
