"""Framing and compression, through both datasets and both engines."""

import gzip
import io
import struct
import tarfile
import zipfile
import zlib

import pytest

import torchrec_io as tio
from tests.support import COMPRESS, flip, framed, masked_crc, write
from torchrec_io.storage import compression

pytestmark = pytest.mark.usefixtures("engine")
PAYLOADS = [b"first", b"", b"ends in NULs\0\0", bytes(range(40))]


@pytest.fixture(params=[tio.TFRecordDataset, tio.TFRecordStream])
def read(request, tmp_path):
    paths = (tmp_path / f"{number}.tfrecord" for number in range(10**6))

    def read(content, **options):
        (path := next(paths)).write_bytes(content)
        return list(request.param(path, bytes, **options))

    return read


@pytest.fixture(params=["isal", "zlib"])
def inflater(request, monkeypatch):
    if request.param == "zlib":
        monkeypatch.setattr(compression, "_fast_zlib", zlib)


@pytest.mark.parametrize("kind", COMPRESS)
@pytest.mark.parametrize("payloads", [[], [b"only"], PAYLOADS, [bytes(3_000_000), b"x"] * 2])
def test_compression_is_found_from_the_content(read, inflater, kind, payloads):
    assert read(COMPRESS[kind](framed(*payloads))) == payloads


@pytest.mark.parametrize("size", [376, 35615, 40056, 559903])
def test_a_plain_file_may_begin_like_a_compressed_one(read, size):
    assert read(framed(b"x" * size, b"y")) == [b"x" * size, b"y"]


@pytest.mark.parametrize("kind", ["GZIP", "ZLIB"])
def test_members_may_split_a_record_or_be_empty(read, inflater, kind):
    content = framed(*PAYLOADS)
    parts = [b"", content[:5], content[5:30], b"", b"", content[30:], b""]
    assert read(b"".join(map(COMPRESS[kind], parts))) == PAYLOADS


def test_padding_after_gzip_is_allowed_but_garbage_is_not(read):
    assert read(gzip.compress(framed(*PAYLOADS)) + bytes(512)) == PAYLOADS
    with pytest.raises(tio.CorruptRecordError):
        read(gzip.compress(framed(*PAYLOADS)) + b"junk")


@pytest.mark.parametrize("kind", COMPRESS)
def test_every_cut_is_an_error_unless_between_plain_records(read, kind):
    content = COMPRESS[kind](framed(*PAYLOADS))
    whole = {len(framed(*PAYLOADS[:n])): n for n in range(1 if kind else 5)}
    for size in range(len(content)):
        if size in whole:
            assert read(content[:size]) == PAYLOADS[: whole[size]]
        else:
            with pytest.raises(tio.CorruptRecordError, match=r"tfrecord, record \d \(byte \d+\)"):
                read(content[:size])


@pytest.mark.parametrize("kind", COMPRESS)
@pytest.mark.parametrize("mask", [0x01, 0xFF])
def test_every_flipped_byte_gives_an_error_or_the_right_data(read, kind, mask):
    content = COMPRESS[kind](framed(*PAYLOADS))
    for position in range(len(content)):
        damaged = bytearray(content)
        damaged[position] ^= mask
        try:
            assert read(damaged) == PAYLOADS
            assert kind, "every byte of a plain file is under a checksum"
        except tio.CorruptRecordError:
            pass


@pytest.mark.parametrize(
    ("position", "problem"), [(21, "header fails"), (30, "header fails"), (35, "payload fails")]
)
def test_a_bad_checksum_names_the_record_and_the_way_out(read, position, problem):
    content = bytearray(framed(b"first", b"second"))
    content[position] ^= 1
    with pytest.raises(tio.CorruptRecordError, match=rf"record 1 \(byte 21\): the {problem}.*skip"):
        read(content)


def test_verify_false_skips_only_payload_checksums(read):
    assert read(framed(b"abc").replace(b"abc", b"abd"), verify=False) == [b"abd"]
    with pytest.raises(tio.CorruptRecordError):
        read(b"\2" + framed(b"abc")[1:], verify=False)


def archive(kind):
    out = io.BytesIO()
    if kind == "zip":
        with zipfile.ZipFile(out, "w") as file:
            file.writestr("data", framed(b"x"))
    else:
        with tarfile.open(fileobj=out, mode=kind) as file:
            file.addfile(tarfile.TarInfo("data"))
    return out.getvalue()


@pytest.mark.parametrize(
    ("content", "seems"),
    [
        (b"version https://git-lfs.github.com/spec/v1\noid sha256:00\nsize 1\n", "Git LFS"),
        (b"\n<!DOCTYPE html>\n<html><body>Sign in</body></html>", "HTML"),
        (archive("zip"), "ZIP"),
        (archive("w"), "tar archive"),
        (archive("w:gz"), "tar archive"),
        (b"PAR1" + bytes(40), "Parquet"),
        (bytes.fromhex("83af70d10d884a3f") + bytes(56), "ArrayRecord"),
    ],
    ids=range(7),
)
def test_another_format_is_named(read, content, seems):
    with pytest.raises(tio.CorruptRecordError, match=f"seems to be .*{seems}"):
        read(content)


@pytest.mark.parametrize("kind", COMPRESS)
def test_a_record_over_the_limit_is_refused(read, kind):
    content = COMPRESS[kind](framed(b"x", b"y" * 100))
    assert len(read(content, max_record_bytes=100)) == 2
    with pytest.raises(tio.TFRecordError, match=r"record 1 .*100 bytes.*max_record_bytes"):
        read(content, max_record_bytes=99)


@pytest.mark.parametrize("kind", COMPRESS)
@pytest.mark.parametrize("length", [2**40, 2**63, 2**64 - 1])
def test_a_huge_length_with_a_sound_checksum_allocates_nothing(read, kind, length):
    header = struct.pack("<Q", length)
    with pytest.raises(tio.TFRecordError):
        read(COMPRESS[kind](header + masked_crc(header) + b"tiny"))


def test_an_empty_shard_among_full_ones_is_passed(tmp_path):
    contents = [[], [b"a"], [], [], [b"b", b"c"], []]
    paths = [write(tmp_path / str(i), payloads) for i, payloads in enumerate(contents)]
    assert tio.TFRecordDataset(paths, bytes)[[2, 0, 1]] == [b"c", b"a", b"b"]
    assert list(tio.TFRecordStream(paths, bytes)) == [b"a", b"b", b"c"]


def skipping(path):
    with pytest.warns(UserWarning, match="Skipped") as caught:
        payloads = list(tio.TFRecordStream(path, bytes, on_error="skip"))
    return payloads, [str(warning.message) for warning in caught]


def test_skipping_loses_only_the_damaged_record(tmp_path):
    # The third holds records of its own, which must not be mistaken for the file's.
    payloads = [b"first", b"", framed(b"inner", b"records"), b"last"]
    owners = [n for n, payload in enumerate(payloads) for _ in framed(payload)]
    for position, lost in enumerate(owners):
        flip(path := write(tmp_path / str(position), payloads), position)
        found, messages = skipping(path)
        assert found == payloads[:lost] + payloads[lost + 1 :]
        assert len(messages) == 1
        assert f"{path}, record {lost} (byte {owners.index(lost)})" in messages[0]


def test_skipping_crosses_a_long_damaged_stretch(tmp_path):
    path = tmp_path / "data"
    path.write_bytes(framed(b"before") + b"\xaa" * 20_000_000 + framed(b"after", b"cut")[:-2])
    assert skipping(path)[0] == [b"before", b"after"]


@pytest.mark.parametrize("tail", [b"", b"\xff" * 20], ids=["cut", "damaged"])
def test_skipping_keeps_all_that_can_be_inflated(tmp_path, inflater, tail):
    payloads = [str(i).encode() * 50 for i in range(5000)]
    packer = zlib.compressobj(wbits=31)
    path = tmp_path / "data"
    path.write_bytes(packer.compress(framed(*payloads)) + packer.flush(zlib.Z_FULL_FLUSH) + tail)
    assert skipping(path)[0] == payloads


def test_skipping_does_not_hide_a_file_of_another_format(tmp_path):
    (tmp_path / "data").write_bytes(archive("zip"))
    with pytest.raises(tio.CorruptRecordError, match="ZIP"):
        list(tio.TFRecordStream(tmp_path / "data", bytes, on_error="skip"))


def test_a_full_gzip_header_may_be_read_in_two_parts(read, monkeypatch):
    monkeypatch.setattr(compression, "_INPUT", 64)
    header = b"\x1f\x8b\x08\x1e" + bytes(6) + b"\2\0hi" + b"name\0comment\0"
    header += struct.pack("<H", zlib.crc32(header) & 0xFFFF)
    assert read((header + gzip.compress(framed(*PAYLOADS))[10:]) * 70) == PAYLOADS * 70
