"""on_error, and filter."""

import io
import json
import tracemalloc
import warnings
from itertools import islice

import numpy as np
import PIL.Image
import pytest
from torch.utils.data import DataLoader

import torchrec_io as tio
from tests.data.test_randomness import draws
from tests.support import ID, example, flip, id_batches, ids, ints, numbered, strings, write
from torchrec_io.codec import memory

pytestmark = pytest.mark.filterwarnings("ignore:Skipped", "ignore:Replaced")

FEATURES = ID | {"image": tio.Image(size=4, crop=tio.Crop.random())}
BAD = [0, 700, 701, 1999]
SOUND = [n for n in range(2000) if n not in BAD]


def jpeg(level):
    PIL.Image.fromarray(np.full((8, 8, 3), level, np.uint8)).save(out := io.BytesIO(), "JPEG")
    return out.getvalue()


def photos(folder, count, bad):
    images = [jpeg(level) for level in range(0, 200, 10)]
    spoilt = [b"<html>", images[0][:-40]]
    values = [spoilt[n % 2] if n in bad else images[n % 20] for n in range(count)]
    records = [example(id=ints(n), image=strings(value)) for n, value in enumerate(values)]
    return [write(folder / f"part-{i}", records[i * count // 2 :][: count // 2]) for i in (0, 1)]


@pytest.fixture(scope="module")
def paths(tmp_path_factory):
    return photos(tmp_path_factory.mktemp("photos"), 2000, BAD)


def checked(batches):
    for batch in batches:
        levels = batch["image"].flatten(-3)[..., 0].long()
        assert (levels - batch["id"] % 20 * 10).abs().max() <= 1
        yield batch


def resumes_exactly(make, limit=None):
    loader = make()
    steps = [(ids([b]), json.dumps(loader.state_dict())) for b in islice(loader, limit)]
    for done in (1, len(steps) // 2, len(steps) - 1):
        (resumed := make()).load_state_dict(json.loads(steps[done - 1][1]))
        rest = islice(resumed, limit and limit - done)
        assert id_batches(rest) == [batch for batch, _ in steps[done:]]
    return [batch for batch, _ in steps]


@pytest.mark.parametrize("mode", [{"threads": 0}, {"threads": 3}, {"num_workers": 2}], ids=str)
def test_a_stream_gives_all_the_other_samples_in_full_batches(paths, mode):
    stream = tio.TFRecordStream(paths, FEATURES, on_error="skip", shuffle=True, buffer_size=300)
    batches = resumes_exactly(lambda: tio.Loader(stream, 64, **mode))
    assert sorted(i for batch in batches for i in batch) == SOUND
    assert sum(len(batch) < 64 for batch in batches) == mode.get("num_workers", 1)


def test_each_bad_sample_is_named_once(paths):
    with warnings.catch_warnings(record=True) as said:
        warnings.simplefilter("always")
        assert ids(checked(tio.TFRecordStream(paths, FEATURES, on_error="skip"))) == SOUND
    places = [f"Skipped: {paths[n // 1000]}, record {n % 1000} " for n in BAD]
    assert [str(w.message).partition("(byte")[0] for w in said] == places


@pytest.mark.parametrize("batch_size", [None, 50])
def test_ranks_stay_in_step_and_resume(paths, batch_size):
    def make(rank):
        options = {"shuffle": True, "buffer_size": 300, "rank": rank, "world_size": 2}
        stream = tio.TFRecordStream(paths, FEATURES, on_error="skip", **options)
        return tio.Loader(stream if batch_size else tio.Mixture([stream], [1]), 50)

    per_rank = [resumes_exactly(lambda rank=rank: make(rank)) for rank in (0, 1)]
    assert [list(map(len, batches)) for batches in per_rank] == [[50] * 20] * 2
    left, right = ({i for batch in batches for i in batch} for batches in per_rank)
    assert sorted([*left, *right]) == SOUND
    assert len(ids(checked(make(0)))) == 1000


def test_a_dataset_replaces_a_bad_sample_with_the_same_one_each_time(paths):
    dataset = tio.TFRecordDataset(paths, FEATURES | {"from": tio.Origin()}, on_error="replace")
    expected = [{0: 1, 700: 702, 701: 702, 1999: 1}.get(n, n) for n in range(2000)]
    assert ids(checked(tio.Loader(dataset, 256))) == expected
    assert ids(checked(DataLoader(dataset, 256, num_workers=1))) == expected
    with pytest.warns(UserWarning, match=r"Replaced: .*part-0, record 700 "):
        assert dataset[700]["from"].tolist() == [0, 702]


@pytest.mark.parametrize("position", [0, 9, 20], ids=["length", "its crc", "payload"])
@pytest.mark.parametrize("features", [ID, bytes])
def test_a_dataset_replaces_a_damaged_record(tmp_path, engine, position, features):
    files = numbered(tmp_path, [4, 4])
    expected = tio.TFRecordDataset(files, features)[[0, 1, 2, 3, 5, 5, 6, 7]]
    flip(files[1], position)
    found = tio.TFRecordDataset(files, features, on_error="replace")[:]
    assert found == expected if features is bytes else ids([found]) == ids([expected])
    with pytest.raises(tio.CorruptRecordError):
        tio.TFRecordDataset(files, features)[:]


def readers(paths, features):
    return [
        tio.TFRecordDataset(paths, features, on_error="replace"),
        tio.TFRecordStream(paths, features, on_error="skip"),
        tio.TFRecordStream(paths, features, on_error="skip", rank=0, world_size=2),
    ]


def test_a_long_run_of_bad_samples_is_an_error(tmp_path):
    for data in readers(photos(tmp_path, 400, range(400)), FEATURES):
        with pytest.raises(tio.FeatureError, match="in a row, so the spec is wrong") as caught:
            list(tio.Loader(data, 8))
        assert caught.value.file.endswith("part-0")


@pytest.mark.parametrize("misfit", [{"missing": tio.Image()}, {"id": tio.Fixed("int64", (2,))}])
def test_a_record_that_does_not_fit_is_never_passed_over(paths, misfit):
    for data in readers(paths, FEATURES | misfit):
        with pytest.raises(tio.FeatureError, match=r"no feature|holds 1 value"):
            list(tio.Loader(data, 8))


def test_each_dataset_names_its_own_way(paths):
    with pytest.raises(ValueError, match='only TFRecordStream can "skip"'):
        tio.TFRecordDataset(paths, on_error="skip")


def third(sample):
    return sample["id"] % 3 == 1


@pytest.mark.parametrize("mode", [{"threads": 0}, {"threads": 3}, {"num_workers": 2}], ids=str)
def test_a_filter_comes_before_the_transform_and_batches_stay_full(tmp_path, mode):
    options = {"shuffle": True, "buffer_size": 30, "transform": lambda s: {"id": -s["id"]}}
    stream = tio.TFRecordStream(numbered(tmp_path, [100, 80]), ID, filter=third, **options)
    batches = resumes_exactly(lambda: tio.Loader(stream, 7, **mode))
    assert sorted(-i for batch in batches for i in batch) == list(range(1, 180, 3))
    assert sum(len(batch) < 7 for batch in batches) == mode.get("num_workers", 1)
    assert len(ids(DataLoader(stream, 7))) == 60
    with pytest.raises(TypeError, match="filter has no length"):
        len(stream)


def test_a_filter_draws_repeatable_numbers_that_are_not_the_transforms(tmp_path):
    stream = tio.TFRecordStream(
        numbered(tmp_path, [400]),
        ID,
        filter=lambda _: tio.rng().random() < 0.1,
        transform=lambda s: s | {"x": s["id"] * 0 + tio.rng().random()},
    )
    found = draws(tio.Loader(stream, 8))
    assert found == draws(stream) and 20 < len(found) < 60 and max(found.values()) > 0.5


def test_on_several_ranks_a_filter_names_two_ways_that_work(tmp_path):
    files = numbered(tmp_path, [100, 80])

    def stream(rank, **options):
        return tio.TFRecordStream(files, ID, filter=third, rank=rank, world_size=2, **options)

    with pytest.raises(ValueError, match=r'stop="never".*balance="none"'):
        next(iter(stream(0)))
    kept = list(range(1, 180, 3))
    assert ids(stream(0, balance="none")) + ids(stream(1, balance="none")) == kept
    endless = resumes_exactly(
        lambda: tio.Loader(tio.Mixture([stream(1)], [1], stop="never"), 20), 6
    )
    assert [i for batch in endless for i in batch] == kept[30:] * 4


def test_a_strict_filter_does_not_hold_on_to_what_it_refused(tmp_path, monkeypatch):
    monkeypatch.setattr(memory, "SMALL", 2**30)
    path = write(tmp_path / "data", [bytes([n % 200]) * 20_000 for n in range(4000)])
    stream = tio.TFRecordStream(path, bytes, filter=lambda p: p[0] == 7, batch_size=20)
    tracemalloc.start()
    try:
        assert list(stream) == [[b"\x07" * 20_000] * 20]
        assert tracemalloc.get_traced_memory()[1] < 15_000_000
    finally:
        tracemalloc.stop()
