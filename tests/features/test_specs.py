import io
import json
import pickle
import struct

import numpy as np
import PIL.Image
import pytest
import torch
from torch.utils.data import DataLoader

import torchrec_io as tio
from tests.features.expected import SPECS, describe
from tests.support import FIXTURES, example, field, floats, ints, plain, strings, varint, write

pytestmark = pytest.mark.usefixtures("engine")


@pytest.fixture
def read(tmp_path):
    def read(spec, *features, **siblings):
        """Return a dataset with a record for each value of "x", where None is no key."""
        records = [example(siblings if f is None else {"x": f, **siblings}) for f in features]
        return tio.TFRecordDataset(write(tmp_path / "data", records), {"x": spec})

    return read


def encoded(pixels, file_format="PNG", mode=None):
    out, image = io.BytesIO(), PIL.Image.fromarray(np.array(pixels, np.uint8))
    (image.convert(mode) if mode else image).save(out, file_format)
    return out.getvalue()


def tensor_proto(dtype, shape, body=b""):
    dims = b"".join(field(2, b"\x08" + varint(size)) for size in shape)
    return bytes([8, dtype]) + field(2, dims) + body


@pytest.mark.parametrize("name", ["specs", "specs-gzip", "specs-zlib"])
def test_each_spec_gives_what_tensorflow_gives(name):
    dataset = tio.TFRecordDataset(FIXTURES / f"{name}.tfrecord", SPECS)
    expected = json.loads((FIXTURES / "specs.json").read_text())
    assert describe(next(iter(DataLoader(dataset, 3)))) == expected
    assert describe(tio.Collate(features=SPECS)(list(dataset))) == expected


def test_a_batch_of_one_has_the_types_of_any_other():
    dataset = tio.TFRecordDataset(FIXTURES / "specs.tfrecord", SPECS)
    for name, value in dataset[[0]].items():
        assert type(value) is type(dataset[:][name])
        assert len(value) == 1


ALL_SPECS = [
    *SPECS.values(),
    tio.Fixed("float32", 2, default=[float("nan"), -float("inf")]),
    tio.VarLen(tio.Raw("int16", ("n", -1), stack=False), key='a"b\n'),
    tio.FeatureList(tio.Image("L", size=(2, 3), default=0), pad=1),
    tio.SerializedTensor("complex64", (None, 2), default=1j),
]


def test_specs_are_frozen_comparable_picklable_and_print_as_python():
    namespace = {name: getattr(tio, name) for name in tio.__all__}
    for spec in ALL_SPECS:
        assert eval(repr(spec), namespace) == pickle.loads(pickle.dumps(spec)) == spec
        with pytest.raises(AttributeError):
            spec.key = "other"
    assert len({tio.Fixed(d) for d in (torch.int32, np.int32, np.dtype("i4"), "int32")}) == 1
    assert tio.Fixed("int32") != tio.Fixed("int32", (1,)) != tio.VarLen("int32", (1,))


@pytest.mark.parametrize(
    "source",
    [
        "Fixed('int7')",
        "Fixed(None)",
        "Fixed('complex64')",
        "Fixed('int64', (-1,))",
        "Fixed('uint8', default=256)",
        "Fixed('int64', default=0.5)",
        "Fixed('int64', 3, default=[1, 2])",
        "Fixed(bytes, default=0)",
        "VarLen('uint8', pad=-1)",
        "VarLen(bytes, pad=0)",
        "VarLen(Fixed('int64'))",
        "Raw('uint8', (-1, -1))",
        "Raw('>f4')",
        "Raw(bytes)",
        "Raw('uint8', pad=0, stack=False)",
        "Raw('uint8', (2,), default=[1, 2, 3])",
        "Image('HSV')",
        "Image(size=(3,))",
        "FeatureList('int64')",
        "FeatureList(VarLen('int64'), pad=0)",
    ],
)
def test_a_spec_that_makes_no_sense_is_refused_at_once(source):
    with pytest.raises((TypeError, ValueError)):
        eval(source, vars(tio))


@pytest.mark.parametrize(
    ("spec", "present", "empty", "expected"),
    [
        (tio.Fixed("int8", 2, default=9), ints(1, 2), ints(), [[1, 2], [9, 9]]),
        (tio.Fixed("float64", 2, default=[3, 4]), floats(1, 2), floats(), [[1, 2], [3, 4]]),
        (tio.Fixed(str, default="-"), strings(b""), strings(), ["", "-"]),
        (
            tio.Fixed(bytes, 2, default=b"-"),
            strings(b"a", b"\0"),
            strings(),
            [[b"a", b"\0"], [b"-"] * 2],
        ),
        (tio.VarLen("bool"), ints(1), ints(), [[True], []]),
        (tio.VarLen(str), strings(b"a"), strings(), [["a"], []]),
        (tio.Raw("uint8", 2, default=7), strings(b"\1\2"), strings(b""), [[1, 2], [7, 7]]),
        (
            tio.SerializedTensor("int32", (), default=7),
            strings(tensor_proto(3, ())),
            strings(),
            [0, 7],
        ),
        (
            tio.Image("L", default=encoded([[7]])),
            strings(encoded([[1]])),
            strings(b""),
            [[[[1]]], [[[7]]]],
        ),
    ],
    ids=range(9),
)
def test_missing_kindless_and_empty_are_alike(read, spec, present, empty, expected):
    dataset, (value, default) = read(spec, None, present, b"", empty), expected
    assert plain(dataset[:]["x"]) == [default, value, default, default]
    assert [plain(sample["x"]) for sample in dataset] == [default, value, default, default]


@pytest.mark.parametrize(
    ("spec", "good", "bad", "message"),
    [
        (tio.Fixed("int64"), ints(1), None, r'no feature "x".*has: label.*default='),
        (tio.Fixed("int64"), ints(1), b"", r"has no value.*default="),
        (tio.Fixed("int64"), ints(1), ints(1, 2), r"holds 2 values.*needs 1.*VarLen"),
        (tio.Fixed("int64", default=0), ints(1), floats(), r"float_list.*int64_list.*as float32"),
        (tio.Fixed("int8"), ints(-128), ints(128), r"128, which does not fit int8"),
        (tio.VarLen("uint64"), ints(1, 2), ints(0, -1), r"-1, which does not fit uint64"),
        (tio.Fixed("bool"), ints(1), ints(2), r"2, which does not fit bool"),
        (tio.Fixed("float16"), floats(float("inf")), floats(1e6), r"does not fit float16"),
        (tio.VarLen(str), strings(b"a", b"b"), strings(b"\xff"), r"not UTF-8.*bytes"),
        (tio.VarLen("int64", 2), ints(), ints(1, 2, 3), r"3 values.*multiple of 2"),
        (
            tio.Raw("float32", 3),
            strings(bytes(12)),
            strings(bytes(3)),
            r"3 bytes.*needs 12.*fit uint8",
        ),
        (tio.Raw("int16"), strings(bytes(2)), strings(bytes(3)), r"multiple of 2"),
        (tio.Raw("uint8"), strings(b"a"), strings(b"a", b"b"), r"2 values.*VarLen"),
        (tio.Raw("uint8"), strings(b"a"), strings(b"ab"), r"shape \(2,\).*pad=.*stack=False"),
        (tio.VarLen(tio.Raw("uint8", 1)), strings(b"a"), strings(b"a", b"bc"), r"value 1 holds 2"),
        (tio.Image(), strings(encoded([[1]])), strings(b"pixels"), r"no encoded image.*Raw"),
        (tio.Image(), strings(encoded([[1]])), strings(encoded([[1]])[:42]), r"cannot be decoded"),
        *(
            (
                tio.SerializedTensor(*spec),
                strings(tensor_proto(4, [1], b"\x22\1a")),
                strings(bad),
                message,
            )
            for spec, bad, message in [
                (["uint8"], tensor_proto(1, [1]), "holds float32"),
                (["uint8", [1]], tensor_proto(4, [2]), r"shape \(2,\)"),
                (["uint8", [1]], tensor_proto(4, [1], b"\x22\1"), "no serialized tensor"),
                ([], tensor_proto(4, [1], b"\x22\2ab"), "2 bytes.*needs 1"),
                ([], tensor_proto(4, [1], b"\x38\1\x38\2"), "do not fit"),
                ([], tensor_proto(4, [1], b"\x38\x80\2"), "256 does not fit"),
                ([], tensor_proto(4, [-1]), "damaged"),
                ([], tensor_proto(20, [1]), "dtype number 20"),
                ([], tensor_proto(1, [2**20, 2**20]), "max_fill_bytes"),
                ([], tensor_proto(7, [2**40, 0]), "max_fill_bytes"),
                ([], tensor_proto(1, [1]), "is float32, but another is uint8"),
            ]
        ),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_an_error_names_the_file_record_offset_and_feature(read, spec, good, bad, message):
    offset = 16 + len(example(x=good, label=ints(0)))
    with pytest.raises(tio.FeatureError, match=message) as caught:
        read(spec, good, bad, label=ints(0))[:]
    assert f"/data, record 1 (byte {offset}): " in str(caught.value)
    assert 'feature "x"' in str(caught.value)


@pytest.mark.parametrize(
    ("payload", "message"),
    [
        (example(label=ints(1)), 'Did you mean "label"'),
        (example(lists={"lable": [ints(1)]}), "FeatureList"),
        (b"\x18\x05\x22\x03abc", "no Example at all.*features=bytes"),
        (b"plain text", "no Example.*features=bytes"),
    ],
)
def test_a_missing_key_comes_with_the_likely_reason(tmp_path, payload, message):
    with pytest.raises(tio.FeatureError, match=message):
        tio.TFRecordDataset(write(tmp_path / "data", [payload]), {"lable": tio.Fixed("int64")})[0]


def test_raw_takes_its_shape_from_siblings(tmp_path):
    records = [
        example(
            {
                "im/data": strings(bytes(range(h * w))),
                "im/h": ints(h),
                "w": ints(w),
                "im/shape": ints(h, w),
            }
        )
        for h, w in [(1, 2), (2, 1)]
    ]
    path = write(tmp_path / "data", records)
    for shape in [("h", "w"), ("im/h", -1), "shape", "im/shape"]:
        dataset = tio.TFRecordDataset(path, {"im": {"data": tio.Raw("uint8", shape, pad=9)}})
        assert plain(dataset[1]) == {"im": {"data": [[0], [1]]}}
        assert plain(dataset[:]) == {"im": {"data": [[[0, 1], [9, 9]], [[0, 9], [1, 9]]]}}
    listed = tio.TFRecordDataset(path, {"im/data": tio.Raw("uint8", "im/shape", stack=False)})
    assert [tuple(array.shape) for array in listed[[0, 0]]["im/data"]] == [(1, 2), (1, 2)]


def test_one_sibling_may_vary_while_another_does_not(tmp_path):
    records = [example(x=strings(bytes(2 * n)), h=ints(2), w=ints(n)) for n in (1, 3)]
    path = write(tmp_path / "data", [*records, example(x=strings(b"ab"), h=ints(2))])
    dataset = tio.TFRecordDataset(path, {"x": tio.Raw("uint8", ("h", 1, "w"), stack=False)})
    assert [array.shape for array in dataset[:2]["x"]] == [(2, 1, 1), (2, 1, 3)]
    with pytest.raises(tio.FeatureError, match=r'record 2 .* from "w", which is missing'):
        dataset[:]


@pytest.mark.parametrize("sibling", [ints(), ints(-1), ints(1, 1), ints(2**62)])
def test_a_bad_sibling_is_an_error(read, sibling):
    with pytest.raises(tio.FeatureError, match='feature "x"'):
        read(tio.Raw("uint8", ("n", "n")), strings(b"a"), n=sibling)[0]


def test_a_raw_scalar_and_a_bool_byte_of_two(read):
    assert read(tio.Raw("int64", ()), strings(struct.pack("<q", -5)))[0]["x"].item() == -5
    flags = read(tio.Raw("bool"), strings(b"\0\1\2"))[0]["x"]
    assert flags.view(torch.uint8).tolist() == [0, 1, 1]


def test_bfloat16_rounds_as_torch_does(read):
    values = torch.tensor([1.00390625, 1.01171875, -3.14159, 1e-40, float("inf")])
    found = read(tio.VarLen(torch.bfloat16), floats(*values.tolist()))[0]["x"]
    assert torch.equal(found, values.bfloat16())


def test_tensor_values_repeat_and_content_wins(read):
    protos = [b"", b"\x3a\2\1\2", b"\x38\x09\x22\3abc", b"\x22\3abc\x38\x09"]
    dataset = read(
        tio.SerializedTensor("uint8", 3), *(strings(tensor_proto(4, [3], p)) for p in protos)
    )
    expected = [[0, 0, 0], [1, 2, 2], [97, 98, 99], [97, 98, 99]]
    assert dataset[[3]]["x"].tolist() == expected[3:]
    assert dataset[:]["x"].tolist() == expected


def test_a_sequence_of_arrays_is_ragged_or_padded(read):
    rows = strings(b"ab", b"cd"), None, strings(b"e")
    assert plain(read(tio.VarLen(tio.Raw("uint8", pad=0)), *rows)[:]["x"]) == [
        [[97, 98], [99, 100]],
        [],
        [[101, 0]],
    ]
    assert read(tio.VarLen(tio.Raw("uint8"), pad=0), *rows)[:]["x"].shape == (3, 2, 2)
    assert plain(read(tio.VarLen(tio.Raw("uint8", stack=False)), *rows)[[2]]["x"]) == [[[101]]]
    assert read(tio.VarLen(tio.Image(size=(2, 4))), None)[0]["x"].shape == (0, 3, 2, 4)


def test_feature_lists_take_every_kind_of_step(tmp_path):
    steps = [strings(b"\1\2"), strings(b"\3\4")]
    records = [
        example(n=ints(2), lists={"x": steps}),
        example(n=ints(1)),
        example(n=ints(1), lists={"x": [b""]}),
    ]
    path = write(tmp_path / "data", records)

    def batch(spec):
        return plain(tio.TFRecordDataset(path, {"x": tio.FeatureList(spec)})[:]["x"])

    assert batch(tio.Fixed(bytes, default=b"")) == [[b"\1\2", b"\3\4"], [], [b""]]
    assert batch(tio.VarLen(str)) == [[["\1\2"], ["\3\4"]], [], [[]]]
    assert batch(tio.Raw("uint8", ("n",), default=[0, 0])) == [[[1, 2], [3, 4]], [], [[0, 0]]]
    with pytest.raises(
        tio.FeatureError, match=r'record 2 .*feature list "x" at step 0 has no value'
    ):
        batch(tio.Fixed(bytes))


@pytest.mark.parametrize(
    ("file_format", "mode"),
    [("JPEG", "CMYK"), ("JPEG", "L"), ("GIF", "P"), ("BMP", "RGB"), ("WEBP", "RGB")],
)
def test_any_image_becomes_rgb_of_the_size_asked(read, file_format, mode):
    content = encoded(np.full((8, 6, 3), 102), file_format, mode)
    image = read(tio.Image(size=(4, 5)), strings(content))[0]["x"]
    assert (image.shape, image.dtype) == ((3, 4, 5), torch.uint8)
    assert (image.int() - 102).abs().max() <= 2


@pytest.mark.parametrize("options", [{}, {"progressive": True}, {"keep_rgb": True}], ids=str)
def test_a_jpeg_has_pillows_pixels_and_a_cut_one_is_an_error(read, options):
    pixels = np.random.default_rng(0).integers(256, size=(203, 151, 3), dtype=np.uint8)
    PIL.Image.fromarray(pixels).save(out := io.BytesIO(), "JPEG", **options)
    dataset = read(tio.Image(), strings(out.getvalue()), strings(out.getvalue()[:-3000]))
    assert np.array_equal(dataset[0]["x"].permute(1, 2, 0), PIL.Image.open(out))
    with pytest.raises(tio.FeatureError, match="truncated"):
        dataset[1]


def test_too_large_an_image_says_how_to_raise_the_limit(read, monkeypatch):
    monkeypatch.setattr(PIL.Image, "MAX_IMAGE_PIXELS", 10)
    with pytest.raises(tio.FeatureError, match="MAX_IMAGE_PIXELS"):
        read(tio.Image(), strings(encoded(np.zeros((5, 5)))))[0]


def test_two_specs_on_one_key_do_not_share_memory(tmp_path):
    features = {"a": tio.Raw("int16", byteorder="big", key="x"), "b": tio.Raw("int16", key="x")}
    path = write(tmp_path / "data", [example(x=strings(b"\1\0"))])
    assert plain(tio.TFRecordDataset(path, features)[0]) == {"a": [256], "b": [1]}
    with pytest.raises(ValueError, match="both as"):
        tio.TFRecordDataset(path, features | {"x": tio.Fixed("int64")})


def test_a_records_tensors_share_one_limit(read):
    filled = tensor_proto(4, [1000])
    dataset = read(
        tio.VarLen(tio.SerializedTensor(max_fill_bytes=2000)),
        strings(filled, filled),
        strings(*[filled] * 3),
    )
    assert dataset[0]["x"].shape == (2, 1000)
    with pytest.raises(tio.FeatureError, match="max_fill_bytes"):
        dataset[1]


def test_one_huge_record_does_not_inflate_the_next_batch(read):
    dataset = read(tio.Fixed(bytes), strings(bytes(1 << 26)), strings(b"tiny"))
    assert len(dataset[0]["x"]) == 1 << 26
    assert dataset[[1] * 50_000]["x"] == [b"tiny"] * 50_000
