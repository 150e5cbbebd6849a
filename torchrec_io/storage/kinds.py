"""Recognising other file formats, for the error about a file that is not a TFRecord file."""

import re

PLACEHOLDER = b"A TFRecordWriter is replacing this set of shards, or was stopped while it did.\n"

_DECOMPRESS = "compressed with {}. Decompress it first"
_REWRITE = "compressed with {}. Have the job that wrote it use GZIP or no compression"
TF_DATA_SAVE = (
    "what tf.data.Dataset.save writes. Load that with tf.data.Dataset.load, and write its "
    "elements with TFRecordWriter"
)
TF_DATA_SAVE_NAMES = {"snapshot.metadata", "dataset_spec.pb"}

_SIGNATURES: list[tuple[int, bytes | tuple[bytes, ...], str]] = [
    (0, PLACEHOLDER, "a writer's placeholder. Wait for that writer, or write the shards again"),
    (0, b"version https://git-lfs", "a Git LFS pointer. Fetch the data with `git lfs pull`"),
    (0, b"/annex/objects/", "a git-annex pointer. Fetch the data with `git annex get`"),
    (0, (b"PK\x03\x04", b"PK\x05\x06"), "a ZIP archive. Unpack it first"),
    (257, b"ustar", "a tar archive. Unpack it first"),
    (0, b"7z\xbc\xaf\x27\x1c", "a 7-Zip archive. Unpack it first"),
    (0, b"Rar!\x1a\x07", "a RAR archive. Unpack it first"),
    (0, b"PAR1", "a Parquet file. Read it with pyarrow"),
    (0, b"ARROW1", "an Arrow file. Read it with pyarrow"),
    (0, b"Obj\x01", "an Avro file. Read it with fastavro"),
    (0, b"SEQ\x06", "a Hadoop SequenceFile"),
    (0, b"\x0a\x23\xd7\xce", "an MXNet RecordIO file"),
    (0, b"SQLite format 3\0", "an SQLite database"),
    (0, b"\x83\xaf\x70\xd1\x0d\x88\x4a\x3f", "an ArrayRecord file. Read it with array_record"),
    (0, b"\x89HDF\r\n", "an HDF5 file. Read it with h5py"),
    (0, b"\x93NUMPY", "a NumPy array. Read it with numpy.load"),
    (0, b"\x89PNG\r\n", "a PNG image"),
    (0, (b"\xff\xd8\xff\xe0", b"\xff\xd8\xff\xe1", b"\xff\xd8\xff\xdb"), "a JPEG image"),
    (0, b"\x28\xb5\x2f\xfd", _DECOMPRESS.format("Zstandard")),
    (0, b"\xfd7zXZ\0", _DECOMPRESS.format("xz")),
    (4, b"1AY&SY", _DECOMPRESS.format("bzip2")),
    (0, (b"\x04\x22\x4d\x18", b"\x02\x21\x4c\x18"), _DECOMPRESS.format("LZ4")),
    (0, b"\x89LZO\0", _DECOMPRESS.format("lzop")),
    (4, b"sNaPpY", _DECOMPRESS.format("Snappy")),
]
# These formats have no signature, so they are recognised by file name.
_NAMES = {
    r".*\.snappy(\..*)?": _REWRITE.format("Snappy"),
    r".*\.lz4(\..*)?": _REWRITE.format("Hadoop's LZ4"),
    r".*\.lzo_deflate": _REWRITE.format("Hadoop's LZO"),
    r".*\.br": _DECOMPRESS.format("Brotli"),
    r"\d+\.snapshot|snapshot\.metadata|dataset_spec\.pb": f"part of {TF_DATA_SAVE}",
    r".*\.data-\d{5}-of-\d{5}": "part of a TensorFlow checkpoint, or of a tf.data cache",
    r".*\.(pkl|pickle)": "a Python pickle",
    r"(data|lock)\.mdb": "an LMDB database",
}


def recognise(head: bytes, name: str) -> str | None:
    """Describe a file whose first record header is invalid, and say what to do with it.

    None means that it may be a damaged TFRecord file.
    """
    text = head.removeprefix(b"\xef\xbb\xbf").lstrip().lower()
    if text.startswith((b"<!doctype html", b"<html", b"<head", b"<?xml")):
        kind = "an XML document" if text.startswith(b"<?") else "an HTML page"
        return f"{kind}, perhaps from a download that failed. Download it again"
    for at, signature, description in _SIGNATURES:
        if head.startswith(signature, at):
            return description
    if head.startswith(b"\x1f\x8b\x08") and any(head[3:10]):
        return _DECOMPRESS.format("GZIP once more")
    if _is_snappy_block(head):
        return _REWRITE.format("Snappy")
    if re.fullmatch(rb"(\d+ \d+\r?\n)+[\d \r]*", head):
        return "a text index, as DALI reads. Leave it out of the files; index= takes it"
    if head and all(32 <= byte < 127 or byte in b"\t\r\n" for byte in head[:256]):
        return "text" if len(head) > 1 else None
    if any(head[4:8]):  # In a TFRecord file, these are the top of a record's length.
        return next((kind for names, kind in _NAMES.items() if re.fullmatch(names, name)), None)
    return None


def _is_snappy_block(head: bytes) -> bool:
    """Whether a file begins with one of Hadoop's Snappy blocks."""
    # Hadoop writes a block's raw and packed sizes. Snappy then repeats the first, as a varint.
    raw, packed, repeated = int.from_bytes(head[:4]), int.from_bytes(head[4:8]), 0
    for i, byte in enumerate(head[8:12]):
        repeated |= (byte & 127) << 7 * i
        if byte < 128:
            break
    return raw == repeated >= 16 and 0 < packed <= 32 + raw + raw // 6
