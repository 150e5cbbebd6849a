import struct
import sys
import zlib

import pytest

import torchrec_io as tio
from tests.support import example, field, ints, masked_crc, python, strings, varint, write

SCRIPT = """import resource, sys, torchrec_io as tio
tio.TFRecordDataset
resource.setrlimit(resource.RLIMIT_DATA, (4 << 30, 4 << 30))
specs = {"record": tio.Fixed(bytes), "tensor": tio.SerializedTensor(), "image": tio.Image()}
for name, spec in specs.items():
    try:
        list(tio.TFRecordStream(name, {"x": spec}))
    except tio.TFRecordError as error:
        print(error)
print(tio.TFRecordDataset("ordinary", {"x": tio.Raw("float32")})[0]["x"].nbytes)"""


@pytest.mark.skipif(sys.platform != "linux", reason="needs RLIMIT_DATA")
def test_past_a_limit_refusal_is_clear_under_a_4_gb_cap(tmp_path):
    length = struct.pack("<Q", 6 << 30)
    (tmp_path / "record").write_bytes(zlib.compress(length + masked_crc(length)))
    tensor = b"\x08\x01" + field(2, field(2, b"\x08" + varint(10**12)))
    header = b"IHDR" + struct.pack(">IIBBBBB", 60_000, 60_000, 8, 2, 0, 0, 0)
    image = b"\x89PNG\r\n\x1a\n\0\0\0\r" + header + zlib.crc32(header).to_bytes(4) + b"\0\0\0\0IDAT"
    for name, content in [("tensor", tensor), ("image", image), ("ordinary", bytes(30_000_000))]:
        write(tmp_path / name, [example(x=strings(content))])
    lines = python("-c", SCRIPT, cwd=tmp_path).stdout.splitlines()
    endings = ["max_record_bytes", "max_fill_bytes", "MAX_IMAGE_PIXELS", "30000000"]
    assert all(ending in line for ending, line in zip(endings, lines, strict=True))


@pytest.mark.parametrize("spec", [tio.SerializedTensor(), tio.Raw("uint8", "shape")])
def test_a_shape_of_31_dimensions_names_the_limit(tmp_path, spec):
    tensor = b"\x08\x01" + field(2, field(2, b"\x08\x01") * 31) + field(4, bytes(4))
    path = write(tmp_path / "data", [example(v=strings(tensor), shape=ints(*[1] * 31))])
    with pytest.raises(tio.FeatureError, match="over 30 dimensions"):
        tio.TFRecordDataset(path, {"v": spec})[0]
