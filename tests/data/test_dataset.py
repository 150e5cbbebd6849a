import pickle

import numpy as np
import pytest
import torch
from torch.utils import data
from torch.utils.data import DataLoader, default_collate

import torchrec_io as tio
from tests.support import ID, example, flip, id_batches, ids, ints, numbered, plain, strings, write
from torchrec_io.data import indexed

FEATURES = ID | {"tokens": tio.VarLen("int64")}
ALL = list(range(30))


@pytest.fixture
def paths(tmp_path):
    return numbered(tmp_path, [12, 0, 18])


@pytest.fixture
def dataset(paths):
    return tio.TFRecordDataset(paths, FEATURES)


def negate(sample):
    sample["id"] = -sample["id"]
    return sample


class Shifted(tio.TFRecordDataset):
    def __getitem__(self, index):
        sample = super().__getitem__(index)
        return sample | {"id": sample["id"] + 100}


def longest_first(samples):
    samples.sort(key=lambda sample: -len(sample["tokens"]))
    return {"id": torch.stack([sample["id"] for sample in samples])}


def wrapping(samples):
    batch = default_collate(samples)
    assert isinstance(batch, dict)
    batch["id"] = batch["id"] * 2
    return batch


def test_a_sample_is_a_plain_dict(dataset):
    for index in (14, -16, np.int32(14), torch.tensor(14)):
        assert type(dataset[index]) is dict
        assert plain(dataset[index]) == {"id": 14, "tokens": [14, 14]}
    assert dataset.features == FEATURES
    assert ids([dataset[torch.tensor([29, -30, 29])], dataset[10:14]]) == [
        29,
        0,
        29,
        10,
        11,
        12,
        13,
    ]


@pytest.mark.parametrize(
    ("index", "error"),
    [
        (30, IndexError),
        (-31, IndexError),
        ([0, 2**70], IndexError),
        (1.0, TypeError),
        ([True], TypeError),
        ("id", TypeError),
    ],
)
def test_a_bad_index_is_refused(dataset, index, error):
    with pytest.raises(error):
        dataset[index]


@pytest.mark.parametrize("context", [None, "fork", "spawn", "forkserver"])
def test_stock_pytorch_works(paths, dataset, context):
    workers = (
        {"num_workers": 1 + (context == "fork"), "multiprocessing_context": context}
        if context
        else {}
    )

    def read(source, **options):
        return ids(DataLoader(source, 8, **options, **workers))

    shuffled = read(dataset, sampler=data.RandomSampler(dataset))
    assert sorted(shuffled) == ALL != shuffled
    weighted = data.WeightedRandomSampler([i % 10 == 3 for i in ALL], 100)
    assert set(read(dataset, sampler=weighted)) == {3, 13, 23}
    sampler = data.DistributedSampler(dataset, 2, 1)
    assert read(dataset, sampler=sampler) == list(sampler)
    part = data.random_split(data.Subset(dataset, range(10, 30)), [0.5, 0.5])[0]
    assert read(part) == [10 + i for i in part.indices]
    assert read(data.ConcatDataset([tio.TFRecordDataset(p, ID) for p in paths])) == ALL
    assert read(tio.TFRecordDataset(paths, FEATURES, transform=negate)) == [-i for i in ALL]
    assert read(Shifted(paths, FEATURES)) == [i + 100 for i in ALL]
    assert read(dataset, collate_fn=longest_first)[:8] == [3, 7, 2, 6, 1, 5, 0, 4]
    assert read(dataset, collate_fn=wrapping) == [2 * i for i in ALL]


def test_batch_samplers_and_stacked_datasets_work(dataset):
    sampler = data.BatchSampler(range(5), 3, False)
    assert id_batches(DataLoader(dataset, None, sampler=sampler, num_workers=1)) == [
        [0, 1, 2],
        [3, 4],
    ]
    left, right = next(iter(DataLoader(data.StackDataset(dataset, dataset), 3, num_workers=1)))
    assert plain(left) == plain(right) == {"id": [0, 1, 2], "tokens": [[], [1], [2, 2]]}


def test_the_default_collate_makes_no_samples(dataset, monkeypatch):
    monkeypatch.delattr("torchrec_io.data.batch.rows.Block.sample")
    batch = next(iter(DataLoader(data.Subset(dataset, [3, 1]), 2)))
    assert plain(batch) == {"id": [3, 1], "tokens": [[3, 3, 3], [1]]}
    assert ids([default_collate(dataset.__getitems__(ALL)[::-7])]) == ALL[::-7]


@pytest.mark.parametrize("row", [0, 2])
def test_an_edit_to_a_row_is_honoured(dataset, row):
    rows = dataset.__getitems__([1, 2, 3])
    rows[row]["tokens"] = torch.arange(5)
    rows[row]["id"].add_(50)
    batch = default_collate(rows)
    assert plain(batch["tokens"][row]) == [0, 1, 2, 3, 4]
    assert batch["id"].tolist() == [n + 50 * (n == row + 1) for n in (1, 2, 3)]


def test_editing_a_batch_does_not_change_its_rows(dataset):
    rows = dataset.__getitems__([1, 2])
    default_collate(rows)["id"].zero_()
    assert ids(rows) == [1, 2]
    assert [type(row) for row in pickle.loads(pickle.dumps(rows))] == [dict, dict]


def test_a_transform_keeps_lists_of_bytes_with_their_samples(tmp_path):
    path = write(
        tmp_path / "data", [example(w=strings(b"a", b"b")), example(w=strings(b"c", b"d"))]
    )
    dataset = tio.TFRecordDataset(path, {"w": tio.VarLen(bytes)}, transform=lambda s: s | {"n": 1})
    assert plain(next(iter(DataLoader(dataset, 2)))) == {
        "w": [[b"a", b"b"], [b"c", b"d"]],
        "n": [1, 1],
    }


def test_a_key_that_some_samples_lack_is_an_error(paths):
    dataset = tio.TFRecordDataset(
        paths, ID, transform=lambda s: s | {"odd": 1} if s["id"] % 2 else s
    )
    with pytest.raises(tio.FeatureError, match='no "odd"'):
        dataset[[0, 1]]


def test_payloads_go_to_a_transform_untouched(tmp_path):
    dataset = tio.TFRecordDataset(
        write(tmp_path / "data", [b"a\0", b"bcd\0"]), bytes, transform=len
    )
    assert next(iter(DataLoader(dataset, 2))).tolist() == [2, 4]


def test_errors_keep_their_type_and_message_across_workers(tmp_path, engine):
    path = write(tmp_path / "data", [example(id=ints(1, 2)), example(id=ints(1))])
    flip(path, -1)
    dataset = tio.TFRecordDataset(path, ID)
    with pytest.raises(tio.FeatureError, match=r"record 0 \(byte 0\).*holds 2 values"):
        list(DataLoader(dataset, sampler=[0], num_workers=1))
    with pytest.raises(tio.CorruptRecordError, match=r"record 1 .*payload fails"):
        list(DataLoader(dataset, sampler=[1], num_workers=1))


def test_5000_shards_need_few_open_files(tmp_path, few_files):
    numbered(tmp_path, [2] * 5000)
    dataset = tio.TFRecordDataset(tmp_path, ID)
    for each in (dataset, pickle.loads(pickle.dumps(dataset))):
        assert sorted(ids(DataLoader(each, 1000, shuffle=True, num_workers=2))) == list(
            range(10_000)
        )


def test_one_item_picked_from_a_sequence_is_stacked(tmp_path):
    path = write(tmp_path / "data", [example(a=ints(*range(n, n + 2 * n))) for n in (3, 4)])

    def batch(transform):
        features = {"a": tio.VarLen("int64", (2,))}
        return tio.TFRecordDataset(path, features, transform=lambda s: {"a": transform(s["a"])})[:]

    assert batch(lambda steps: steps[1])["a"].tolist() == [[5, 6], [6, 7]]
    assert batch(lambda steps: steps[1:3])["a"].offsets.tolist() == [0, 2, 4]
    assert plain(batch(lambda steps: steps[:, 0])["a"]) == [[3, 5, 7], [4, 6, 8, 10]]


def test_a_transforms_error_names_the_record(paths):
    for kind in (tio.TFRecordDataset, tio.TFRecordStream):
        dataset = kind(paths, ID, transform=lambda s: 1 // int(s["id"] - 14))
        with pytest.raises(
            ZeroDivisionError, match=r"transform raised this for .*-00002, record 2"
        ):
            list(tio.Loader(dataset, 8))


def test_a_transform_that_returns_none_is_told_so(paths):
    for transform in (lambda s: None, lambda s: None if s["id"] == 2 else s):
        dataset = tio.TFRecordDataset(paths, ID, transform=transform)
        for loader in (DataLoader(dataset, 4), tio.Loader(dataset, 4)):
            with pytest.raises(TypeError, match=r"must return the sample.*filter="):
                list(loader)
    sifting = DataLoader(dataset, 4, collate_fn=lambda s: default_collate(list(filter(None, s))))
    assert ids([next(iter(sifting))]) == [0, 1, 3]


def test_checked_indices_are_a_copy_since_samples_may_be_decoded_again(dataset):
    indices = np.array([1, 2, 3])
    numbers = indexed.in_range(indices, len(dataset))
    indices[:] = 0
    assert numbers.tolist() == [1, 2, 3]
