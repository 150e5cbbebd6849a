"""Image's modes and layouts. tests/codec/test_images.py checks pixels."""

import json
import zlib

import numpy as np
import pytest
import torch
from torch.utils.data import DataLoader

import torchrec_io as tio
from tests.images import chunk, dataset, encoded, noise, pillow, png
from tests.support import example, strings, write
from torchrec_io.errors import UndecodableError

pytestmark = pytest.mark.usefixtures("engine")

IDS = np.array([[0, 1, 2], [3, 3, 1]])[..., None]
PALETTE = chunk(b"PLTE", bytes(noise(12)))
PHOTO = encoded(noise(20, 30, 3))


def pixels_of(folder, spec, content):
    return dataset(folder, spec, content)[0]["x"].numpy().transpose(1, 2, 0)


def test_mode_p_gives_class_ids_as_stored(tmp_path):
    masks = [png(IDS, depth) for depth in (2, 4, 8, 16)]
    masks += [png(IDS, n, PALETTE, chunk(b"tRNS", b"\0"), palette=True) for n in (2, 8)]
    for mask in masks:
        assert pixels_of(tmp_path, tio.Image("P"), mask).tolist() == IDS.tolist()
    assert pixels_of(tmp_path, tio.Image("P"), png(IDS % 2, 1)).tolist() == (IDS % 2).tolist()
    doubled = pixels_of(tmp_path, tio.Image("P", size=(4, 6)), masks[-1])
    assert doubled.tolist() == IDS.repeat(2, 0).repeat(2, 1).tolist()


def test_mode_p_and_none_write_what_they_read(tmp_path):
    features = {"mask": tio.Image("P"), "any": tio.Image(None)}
    sample = {"mask": torch.tensor(noise(1, 3, 4)), "any": torch.tensor(noise(2, 3, 4))}
    with tio.TFRecordWriter(tmp_path / "data", features) as writer:
        writer.write(sample)
    torch.testing.assert_close(dict(tio.TFRecordDataset(tmp_path / "data", features)[0]), sample)


def test_mode_none_gives_the_stored_channels(tmp_path):
    cases = [(png(noise(2, 3, n), depth), n) for n in (1, 2, 3, 4) for depth in (8, 16)]
    cases += [(png(IDS, 8, PALETTE, palette=True), 3), (encoded(noise(4, 4), "GIF"), 3)]
    cases += [(png(IDS, 8, PALETTE, chunk(b"tRNS", b"\0"), palette=True), 4)]
    cases += [(encoded(noise(4, 4, 3), mode=m), n) for m, n in (("L", 1), ("RGB", 3), ("CMYK", 3))]
    contents, channels = zip(*cases, strict=True)
    batch = dataset(tmp_path, tio.Image(None, size=2, stack=False), *contents)[:]["x"]
    assert [image.shape for image in batch] == [(n, 2, 2) for n in channels]


def test_a_colour_jpeg_read_as_gray_is_its_stored_brightness(tmp_path):
    content = encoded(noise(4, 4, 3).repeat(5, 0).repeat(5, 1) // 128 * 255)
    (stored := pillow(content)).draft("YCbCr", None)
    assert np.array_equal(pixels_of(tmp_path, tio.Image("L"), content), np.array(stored)[..., :1])


def test_sixteen_bit_modes_convert_other_depths_and_channels(tmp_path):
    deep = np.random.default_rng(0).integers(1 << 16, size=(2, 3, 2))
    for mode, content, expected in [
        ("LA;16", png(deep, 16), deep),
        ("RGB;16", png(deep, 16), deep[..., [0, 0, 0]]),
        ("I;16", png(IDS, 8), IDS * 257),
        ("LA;16", png(IDS, 16), np.dstack([IDS, np.full_like(IDS, 65535)])),
    ]:
        assert pixels_of(tmp_path, tio.Image(mode), content).tolist() == expected.tolist()


def channels_are_innermost(images):
    return images.movedim(-3, -1).is_contiguous()


def touched(sample):
    return {"x": sample["x"].contiguous()}


@pytest.mark.parametrize(
    "options", [{"size": (4, 6)}, {"pad": 7}, {"size": 5, "default": 9}], ids=str
)
def test_channels_last_changes_strides_and_nothing_else(tmp_path, options):
    contents = PHOTO, encoded(noise(9, 40, 3), "PNG"), b"" if "default" in options else PHOTO
    expected = dataset(tmp_path, tio.Image(**options), *contents)[:]["x"]
    images = dataset(tmp_path, tio.Image(**options, channels_last=True), *contents)
    collated = tio.Collate(features=images.features)([touched(sample) for sample in images])
    for batch in (images[:], *tio.Loader(images, 3), *DataLoader(images, 3), collated):
        assert torch.equal(batch["x"], expected)
        assert batch["x"].is_contiguous(memory_format=torch.channels_last)
    assert all(channels_are_innermost(sample["x"]) for sample in images)


def test_channels_last_survives_workers_and_devices(tmp_path):
    images = dataset(tmp_path, tio.Image(size=100, channels_last=True), *[PHOTO] * 4)
    loaders = DataLoader(images, 4, num_workers=1), tio.Loader(images, 4, device="meta")
    for (batch,) in loaders:
        assert batch["x"].stride() == (30_000, 1, 300, 3)


@pytest.mark.parametrize("pad", [None, 5])
@pytest.mark.parametrize("options", [{"size": 4}, {"pad": 0}], ids=str)
@pytest.mark.parametrize("counts", [(2, 2), (3, 0, 1), (0, 0)], ids=str)
def test_channels_last_holds_in_sequences(tmp_path, pad, options, counts):
    frames = [PHOTO, encoded(noise(8, 33, 3)), PHOTO]

    def batch(**more):
        spec = tio.VarLen(tio.Image(**options, **more), pad=pad)
        found = dataset(tmp_path, spec, *(frames[:count] for count in counts))[:]["x"]
        return found.values if pad is None else found

    found = batch(channels_last=True)
    assert torch.equal(found, batch()) and channels_are_innermost(found)


def test_a_feature_list_crops_each_step_alike(tmp_path):
    image = tio.Image(size=4, crop=tio.Crop.random(), channels_last=True)
    path = write(tmp_path / "data", [example(lists={"x": [strings(PHOTO)] * 3})] * 2)
    steps = tio.TFRecordDataset(path, {"x": tio.FeatureList(image, pad=0)})[:]["x"]
    assert steps.shape == (2, 3, 3, 4, 4) and channels_are_innermost(steps)
    assert len(steps.flatten(0, 1).unique(dim=0)) == 2 and torch.equal(steps[:, 0], steps[:, 2])


TENSOR = b"\x08\x04\x12\x04\x12\x02\x08\x02\x22\x02ab"  # uint8 [2]


@pytest.mark.parametrize(
    ("spec", "value", "is_undecodable"),
    [
        (tio.Image(), PHOTO[:700], True),
        (tio.Image(), b"<html>", True),
        (tio.Image(), b"", True),
        (tio.Image(default=0), PHOTO[:700], True),
        (tio.VarLen(tio.Image()), [PHOTO, PHOTO[:700]], True),
        (tio.SerializedTensor(), TENSOR[:-1], True),
        (tio.SerializedTensor(), TENSOR[:-3] + b"\1a", True),
        (tio.Image(), [PHOTO, PHOTO], False),
        (tio.Image(), [], False),
        (tio.Image("P"), PHOTO, False),
        (tio.Image("P"), png(IDS * 100, 16), False),
        (tio.VarLen(tio.Image()), [PHOTO, png(IDS, 8)], False),
        (tio.SerializedTensor("int8"), TENSOR, False),
        (tio.Raw("uint8", (3,)), b"ab", False),
    ],
    ids=lambda value: repr(value)[:30],
)
def test_only_a_damaged_value_is_a_bad_sample(tmp_path, spec, value, is_undecodable):
    with pytest.raises(tio.FeatureError, match="record 0") as caught:
        dataset(tmp_path, spec, value)[0]
    assert isinstance(caught.value, UndecodableError) == is_undecodable


def tfds(folder, feature, *records, steps=False):
    if steps:
        feature = {"pythonClassName": "Dataset", "sequence": {"feature": feature, "length": "-1"}}
    features = {"pythonClassName": "FeaturesDict", "featuresDict": {"features": {"x": feature}}}
    info = {"name": "d", "splits": [{"name": "train", "shardLengths": [str(len(records))]}]}
    (folder / "features.json").write_text(json.dumps(features))
    (folder / "dataset_info.json").write_text(json.dumps(info))
    path = folder / "d-train.tfrecord-00000-of-00001"
    write(path, [example(x=strings(*values)) for values in records])
    return tio.TFRecordDataset.from_tfds(folder, "train")


def tfds_image(dtype, *shape):
    return {"pythonClassName": "Image", "image": {"dtype": dtype, "shape": {"dimensions": shape}}}


@pytest.mark.parametrize(("dtype", "factor"), [("uint8", 1), ("uint16", 257)])
def test_a_tfds_image_of_any_channels_keeps_its_own(tmp_path, dtype, factor):
    stored = [noise(2, 3, n) for n in (1, 2, 3, 4)]
    images = tfds(tmp_path, tfds_image(dtype, -1, -1, -1), *([png(each, 8)] for each in stored))
    for sample, expected in zip(images, stored, strict=True):
        assert sample["x"].permute(1, 2, 0).tolist() == (expected.astype(int) * factor).tolist()


def test_tfds_steps_whose_images_differ_in_size_come_as_lists(tmp_path):
    small = png(noise(2, 3, 3), 8)
    records = [PHOTO, PHOTO], [PHOTO, small], [small], []
    episodes = tfds(tmp_path, tfds_image("uint8", -1, -1, 3), *records, steps=True)
    large, tiny = (3, 20, 30), (3, 2, 3)
    assert episodes[0]["x"].shape == (2, *large)
    assert [step.shape for step in episodes[1]["x"]] == [large, tiny]
    assert episodes[[0, 3, 0]]["x"].values.shape == (4, *large)
    for batch in (episodes[:], tio.Collate(features=episodes.features)(list(episodes))):
        shapes = [[step.shape for step in steps] for steps in batch["x"]]
        assert shapes == [[large, large], [large, tiny], [tiny], []]


@pytest.mark.parametrize(
    ("content", "is_undecodable"), [(b"x\x9c!", True), (zlib.compress(b"a"), False)]
)
def test_a_tfds_tensor_is_a_bad_sample_if_it_does_not_inflate(tmp_path, content, is_undecodable):
    tensor = {"dtype": "uint8", "shape": {"dimensions": [2]}, "encoding": "zlib"}
    with pytest.raises(tio.FeatureError) as caught:
        tfds(tmp_path, {"pythonClassName": "Tensor", "tensor": tensor}, [content])[0]
    assert isinstance(caught.value, UndecodableError) == is_undecodable
