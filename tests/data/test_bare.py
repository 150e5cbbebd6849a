"""A Raw, SerializedTensor or Image as the whole of `features`."""

import copy
import io
import pickle

import numpy as np
import PIL.Image
import pytest
import torch
from torch.utils.data import ConcatDataset, DataLoader, Subset

import torchrec_io as tio
from tests.support import example, field, flip, framed, plain, strings, write

ROWS = [[1], [2, 2], [3, 3, 3], []]
PADDED = [[1, -1, -1], [2, 2, -1], [3, 3, 3], [-1, -1, -1]]


def tensor_proto(dtype, shape, body):
    return bytes([8, dtype]) + field(2, b"".join(field(2, bytes([8, n])) for n in shape)) + body


def png(pixels):
    PIL.Image.fromarray(pixels).save(out := io.BytesIO(), "PNG")
    return out.getvalue()


@pytest.fixture
def arrays(tmp_path):
    return write(tmp_path / "arrays", [np.array(row, "<i2").tobytes() for row in ROWS])


def same(sample):
    return sample


def batches(path, spec, **options):
    """Yield all four records as one batch, from each way of loading."""
    dataset = tio.TFRecordDataset(path, spec, **options)
    stream = tio.TFRecordStream(path, spec, **options)
    batched = tio.TFRecordStream(path, spec, batch_size=4, **options)
    loaders = [
        DataLoader(batched, None),
        DataLoader(batched, None, collate_fn=tio.Collate()),
        tio.Loader(batched),
        DataLoader(ConcatDataset([dataset]), 4, collate_fn=tio.Collate(features=spec)),
    ]
    for source in (dataset, Subset(dataset, range(4)), stream, tio.Mixture([stream], [1])):
        loaders.append(DataLoader(source, 4))
        loaders.append(DataLoader(source, 4, collate_fn=tio.Collate()))
        loaders.append(tio.Loader(source, 4))
    yield dataset[:]
    for (batch,) in loaders:
        yield batch


@pytest.mark.parametrize("transform", [None, torch.clone])
def test_every_way_of_loading_batches_by_the_spec(arrays, engine, transform):
    for batch in batches(arrays, tio.Raw("int16", pad=-1), transform=transform):
        assert type(batch) is torch.Tensor
        assert (batch.dtype, batch.tolist()) == (torch.int16, PADDED)
    for batch in batches(arrays, tio.Raw("int16", stack=False), transform=transform):
        assert [type(row) for row in batch] == [torch.Tensor] * 4
        assert plain(batch) == ROWS


@pytest.mark.parametrize("transform", [None, same])
def test_tensors_of_strings_are_not_transposed(tmp_path, transform):
    words = [[f"{n}a", f"{n}b"] for n in range(4)]
    bodies = [b"".join(field(8, word.encode()) for word in row) for row in words]
    path = write(tmp_path / "data", [tensor_proto(7, [2], body) for body in bodies])
    for batch in batches(path, tio.SerializedTensor(str), transform=transform):
        assert batch == words


def test_images_and_tensors_decode(tmp_path, engine):
    pixels = np.random.default_rng(0).integers(256, size=(4, 5, 6, 3), dtype=np.uint8)
    path = write(tmp_path / "images", map(png, pixels))
    for batch in batches(path, tio.Image(channels_last=True)):
        assert batch.is_contiguous(memory_format=torch.channels_last)
        assert np.array_equal(batch.permute(0, 2, 3, 1), pixels)
    path = write(tmp_path / "t", [tensor_proto(4, p.shape, field(4, p.tobytes())) for p in pixels])
    for spec in (tio.SerializedTensor(), tio.SerializedTensor("uint8", (5, 6, 3))):
        assert np.array_equal(tio.TFRecordDataset(path, spec)[:], pixels)


def test_samples_are_tensors_to_whoever_looks(arrays):
    spec = tio.Raw("int16")
    dataset, stream = tio.TFRecordDataset(arrays, spec), tio.TFRecordStream(arrays, spec)
    assert dataset.features == stream.features == spec
    for sample in (dataset[1], list(tio.Loader(stream))[1]):
        assert type(sample) is torch.Tensor
    for sample in (list(stream)[1], next(iter(DataLoader(dataset, 4, collate_fn=list)))[1]):
        assert repr(sample) == "tensor([2, 2], dtype=torch.int16)"
        for clone in (sample + 0, copy.deepcopy(sample), pickle.loads(pickle.dumps(sample))):
            assert (type(clone), clone.tolist()) == (torch.Tensor, [2, 2])


def test_a_transform_may_return_anything(arrays):
    def batch(transform):
        dataset = tio.TFRecordDataset(arrays, tio.Raw("int16", pad=-1), transform=transform)
        return plain(next(iter(DataLoader(dataset, 4))))

    assert batch(torch.sum) == [1, 4, 9, 0]
    assert batch(lambda row: {"n": len(row)}) == {"n": [1, 2, 3, 0]}
    assert batch(lambda row: [row.sum(), len(row)]) == [[1, 4, 9, 0], [1, 2, 3, 0]]


def test_they_come_from_workers_and_reach_a_device(arrays):
    spec = tio.Raw("int16", pad=-1)
    dataset, stream = tio.TFRecordDataset(arrays, spec), tio.TFRecordStream(arrays, spec)
    assert plain(list(DataLoader(dataset, 4, num_workers=1))) == [PADDED]
    assert plain(list(DataLoader(stream, None, num_workers=1))) == ROWS
    assert plain(list(tio.Loader(stream, 4, num_workers=1))) == [PADDED]
    for loader in (
        tio.Loader(dataset, 4, device="meta"),
        DataLoader(dataset, 4, num_workers=1, collate_fn=tio.Collate("meta")),
    ):
        assert [(batch.is_meta, batch.shape) for batch in loader] == [(True, (4, 3))]


def test_errors_name_the_record_and_a_way_out(arrays, tmp_path):
    with pytest.raises(tio.FeatureError, match=r"record 1 .*: the record has shape .* pad="):
        next(iter(DataLoader(tio.TFRecordDataset(arrays, tio.Raw("int16")), 4)))
    path = write(tmp_path / "data", [example(photo=strings(b"x")), b"\x89PNG", b""])
    dataset = tio.TFRecordDataset(path, tio.Image("L", default=7))
    with pytest.raises(tio.FeatureError, match=r"record 0 .* an Example with: photo"):
        dataset[0]
    with pytest.raises(tio.FeatureError, match=r"record 1 .* PNG .* features=bytes"):
        dataset[1]
    assert plain(dataset[2]) == [[[7]]]
    flip(arrays, 12)
    with pytest.raises(tio.CorruptRecordError, match="record 0"):
        list(tio.TFRecordStream(arrays, tio.Raw("int16")))


@pytest.mark.filterwarnings("ignore:.*record 1")
@pytest.mark.parametrize("transform", [None, torch.clone])
def test_on_error_and_filter_apply(tmp_path, transform):
    images = [png(np.full((1, n), n, np.uint8)) for n in (1, 9, 2, 3)]
    path, spec = (
        write(tmp_path / "data", [images[0], b"<html>", *images[2:]]),
        tio.Image("L", pad=0),
    )
    stream = tio.TFRecordStream(
        path, spec, transform=transform, on_error="skip", filter=lambda image: image.max() < 3
    )
    for loader in (DataLoader(stream, 4), tio.Loader(stream, 4)):
        assert [batch[:, 0, 0].tolist() for batch in loader] == [[[1, 0], [2, 2]]]
    dataset = tio.TFRecordDataset(path, spec, transform=transform, on_error="replace")
    assert next(iter(DataLoader(dataset, 4))).shape == (4, 1, 1, 3)


@pytest.mark.parametrize(
    "spec", [tio.Fixed("int64"), tio.VarLen(tio.Image()), tio.Image(key="a"), tio.Raw("int8", "n")]
)
def test_a_spec_that_needs_an_example_is_refused(arrays, spec):
    with pytest.raises((TypeError, ValueError), match=r'features=\{"name": '):
        tio.TFRecordDataset(arrays, spec)


def test_the_writer_writes_bare_values(arrays, tmp_path):
    with tio.TFRecordWriter(tmp_path / "out", tio.Raw("int16")) as writer:
        for row in ROWS:
            writer.write(row)
        with pytest.raises(tio.FeatureError, match="record 4: cannot write the value"):
            writer.write([2**20])
        with pytest.raises(TypeError, match="not a dict"):
            writer.write({"a": [1]})
    assert (tmp_path / "out").read_bytes() == arrays.read_bytes()
    with tio.TFRecordWriter(tmp_path / "out", tio.Image()) as writer:
        writer.write(encoded := png(np.zeros((2, 2), np.uint8)))
    assert (tmp_path / "out").read_bytes() == framed(encoded)
