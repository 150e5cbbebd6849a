"""Mixing, filtering and replacing join columns. Each must give what one plain read does."""

import copy
import json
import warnings
from itertools import islice

import pytest
import torch
from torch.nn.utils.rnn import pad_sequence
from torch.utils.data import ConcatDataset, DataLoader, Subset, default_collate
from torch.utils.data._utils.collate import default_collate_fn_map

import torchrec_io as tio
from tests.data.test_bad_samples import photos
from tests.data.test_randomness import draw, draws
from tests.features.expected import SPECS, describe
from tests.support import FIXTURES, ID, example, ids, ints, numbered, plain, write
from torchrec_io.data.batch.rows import Block
from torchrec_io.features.decoder import SpecDecoder

FILES = [FIXTURES / "specs.tfrecord"] * 4
FEATURES = SPECS | {"from": tio.Origin(), "last": tio.Image(key="jpeg", channels_last=True)}
WIDE = {f"f{n}": tio.Fixed("int64") for n in range(40)} | {"v": tio.VarLen("int64")}


@pytest.fixture
def no_rows(monkeypatch):
    """Makes it an error to materialise a whole sample."""
    monkeypatch.delattr(Block, "sample")


def is_as_read(batch):
    indices = [3 * file + record for file, record in batch["from"].tolist()]
    expected = tio.TFRecordDataset(FILES, FEATURES)[indices]
    strides = batch["last"].stride() == expected["last"].stride()
    return strides and describe(dict(batch)) == describe(expected)


def joined(kind):
    dataset = tio.TFRecordDataset(FILES, FEATURES)
    stream = tio.TFRecordStream(FILES, FEATURES, shuffle=True)
    if kind == "concatenated":
        return ConcatDataset([Subset(dataset, [4, -1, 2]), ConcatDataset([dataset, dataset])])
    members = {"datasets": [dataset] * 2, "streams": [stream] * 2, "both": [dataset, stream]}
    return tio.Mixture(members[kind], [1, 2])


@pytest.mark.parametrize("mode", [{"threads": 2}, {"num_workers": 1}], ids=str)
@pytest.mark.parametrize("kind", ["datasets", "streams", "both", "concatenated"])
def test_members_are_joined_without_making_a_sample(engine, no_rows, kind, mode):
    options = {"shuffle": kind == "concatenated", "collate_fn": tio.Collate(features=FEATURES)}
    batches = list(tio.Loader(joined(kind), 7, **options, **mode))
    assert sum(len(batch["from"]) for batch in batches) == (27 if options["shuffle"] else 24)
    assert all(map(is_as_read, batches))


@pytest.mark.parametrize("record", [0, 1, 2])
@pytest.mark.parametrize("every", [1, 4])
def test_a_filter_keeps_every_kind_of_value(engine, record, every):
    def keep(sample):
        return sample["from"][1] == record and sample["from"][0] % every == 0

    (batch,) = tio.Loader(tio.TFRecordStream(FILES, FEATURES, filter=keep, shuffle=True), 7)
    assert sorted(batch["from"].tolist()) == [[file, record] for file in range(0, 4, every)]
    assert is_as_read(batch)


@pytest.mark.filterwarnings("ignore:Skipped", "ignore:Replaced")
def test_bad_samples_are_passed_over_without_making_a_sample(tmp_path, no_rows):
    files, features = photos(tmp_path, 20, [3, 4]), ID | {"image": tio.Image(size=4)}
    skipping = tio.TFRecordStream(files, features, on_error="skip")
    assert ids(tio.Loader(skipping, 8)) == [0, 1, 2, *range(5, 20)]
    replacing = tio.TFRecordDataset(files, features, on_error="replace")
    assert ids(tio.Loader(replacing, 8)) == [0, 1, 2, 5, 5, *range(5, 20)]


@pytest.mark.parametrize("batch_size", [None, 8])
def test_a_block_is_bounded_by_what_it_decodes_to(tmp_path, monkeypatch, batch_size):
    counts, decode = [], SpecDecoder.decode
    monkeypatch.setattr(
        SpecDecoder, "decode", lambda d, r, *a, **k: counts.append(len(r)) or decode(d, r, *a, **k)
    )
    features = {"image": tio.Image(size=512)}  # 786 kB from a record of 700 bytes.
    stream = tio.TFRecordStream(photos(tmp_path, 400, []), features, on_error="skip", shuffle=True)
    assert len(list(islice(tio.Loader(stream, batch_size, threads=1), 2))) == 2
    assert max(counts) == 10


def test_an_error_in_joined_rows_names_their_record(tmp_path):
    spec = {"x": tio.Raw("uint8")}
    for name, size in (("a", 2), ("b", 3)):
        with tio.TFRecordWriter(tmp_path / name, spec) as writer:
            writer.write({"x": [1] * size})
    members = [tio.TFRecordDataset(tmp_path / name, spec) for name in "ab"]
    with pytest.raises(tio.FeatureError, match=r"/b, record 0 .* has shape \(3,\)"):
        list(tio.Loader(ConcatDataset(members), 2))


def test_a_concatenation_batches_and_draws_as_its_plain_dicts_do(tmp_path):
    class OneByOne(ConcatDataset):
        """A subclass is read by its `__getitem__`."""

    files = numbered(tmp_path, [5, 6])
    members = [tio.TFRecordDataset(file, ID, transform=draw) for file in files]
    together, singly = (tio.Loader(kind(members), 4) for kind in (ConcatDataset, OneByOne))
    assert draws(together) == draws(singly)
    ragged = ConcatDataset([tio.TFRecordDataset(files, {"id": tio.VarLen("int64")})])
    assert next(iter(tio.Loader(ragged, 2)))["id"].tolist() == [[0], [1]]


@pytest.fixture
def wide(tmp_path):
    def record(n):
        return example({f"f{k}": ints(100 * n + k) for k in range(40)}, v=ints(*[n] * (n % 3)))

    return write(tmp_path / "wide", list(map(record, range(6))))


def edit(sample):
    sample["f1"] += 1
    sample["renamed"] = sample.pop("f2")
    del sample["f3"]
    sample |= {"f4": sample["v"].sum()}
    return sample | {"count": len(sample)}


def test_a_wide_samples_untouched_values_stay_in_their_columns(wide, monkeypatch):
    dataset = tio.TFRecordDataset(wide, WIDE, transform=edit)
    as_dicts = tio.TFRecordDataset(wide, WIDE, transform=lambda sample: edit(dict(sample)))
    expected = describe(as_dicts[:]), plain(as_dicts[2])
    assert (type(dataset[2]), plain(dataset[2])) == (dict, expected[1])
    used, value = set(), Block.value
    monkeypatch.setattr(Block, "value", lambda b, row, name: used.add(name) or value(b, row, name))
    for (batch,) in (tio.Loader(dataset, 6), DataLoader(dataset, 6)):
        assert (list(batch), describe(batch)) == (list(expected[1]), expected[0])
    assert used == {"f1", "f2", "v"}


def test_a_key_that_only_some_wide_samples_lose_is_an_error(wide):
    def drop(sample):
        if sample["f0"] == 200:
            del sample["f9"]
        return sample

    with pytest.raises(tio.FeatureError, match='Sample 2 of the batch has no "f9"'):
        tio.TFRecordDataset(wide, WIDE, transform=drop)[:]


def test_a_narrow_sample_is_a_real_dict_to_a_transform_and_a_filter(tmp_path):
    kinds = set()
    note = lambda sample: kinds.add(type(sample)) or sample  # noqa: E731
    stream = tio.TFRecordStream(numbered(tmp_path, [3]), ID, filter=note, transform=note)
    assert (ids(stream), kinds) == ([0, 1, 2], {dict})


def test_a_collator_can_use_every_operator_of_a_list_of_dicts(tmp_path):
    rows = tio.TFRecordDataset(numbered(tmp_path, [3]), ID).__getitems__([0, 1, 2])
    for row in rows:
        row |= {"id": row["id"] + 10, "new": 1}
    assert [list(reversed(row)) for row in rows] == [["new", "id"]] * 3
    assert rows == list(rows) == copy.copy(rows) and json.dumps(list(map(len, 2 * rows)))
    rows *= 2
    assert plain(default_collate(rows)) == {"id": [10, 11, 12] * 2, "new": [1] * 6}


def test_bare_samples_are_a_list_that_torch_takes(tmp_path):
    path = write(tmp_path / "data", [bytes([n, n]) for n in range(3)])
    dataset, expected = tio.TFRecordDataset(path, tio.Raw("uint8")), [[0, 0], [1, 1], [2, 2]]
    for stack in (torch.stack, lambda rows: pad_sequence(rows, batch_first=True)):
        for load in (DataLoader, tio.Loader):
            assert plain(list(load(dataset, 3, collate_fn=stack))) == [expected]
    rows = dataset.__getitems__([0, 1, 2])
    default_collate(rows).zero_()
    assert plain(rows) == expected
    for row in rows:
        row.unsqueeze_(0)
    assert default_collate(rows).shape == (3, 1, 2)


def test_another_librarys_rule_for_none_still_applies(monkeypatch):
    monkeypatch.setitem(default_collate_fn_map, (type(None), range), lambda batch, **_: len(batch))
    assert default_collate([{"mask": None}] * 2) == {"mask": 2}


def test_the_error_for_what_a_transform_made_names_a_way_that_works(tmp_path):
    features, path = {"id": tio.Fixed(bytes, default=b"", key="none")}, numbered(tmp_path, [2])
    lengths = iter([1, 2, 1, 2])
    dataset = tio.TFRecordDataset(
        path, features, transform=lambda _: {"id": torch.ones(next(lengths))}
    )
    with pytest.raises(tio.FeatureError, match=r"Collate\(features="):
        dataset[:]
    collate = tio.Collate(features={"id": tio.VarLen("float32", pad=0)})
    assert plain(list(tio.Loader(dataset, 2, collate_fn=collate))) == [{"id": [[1, 0], [1, 1]]}]


@pytest.mark.parametrize("kind", [tio.TFRecordDataset, tio.TFRecordStream])
def test_features_always_says_what_is_read(tmp_path, kind):
    features = dict(ID)
    data = kind(numbered(tmp_path, [2]), features)
    features["id"] = tio.VarLen("int64")
    with pytest.warns(UserWarning, match="is a copy"):
        data.features["id"] = tio.VarLen("int64")
    with warnings.catch_warnings(action="error"):
        assert data.features == ID and data.features | features == features


def test_a_wide_sample_inside_a_result_is_a_plain_dict(wide):
    dataset = tio.TFRecordDataset(wide, WIDE, transform=lambda s: (s, s.popitem()[0]))
    sample, last = dataset[1]
    assert (type(sample), len(sample), last) == (dict, 40, "v")


def test_a_concatenation_keeps_its_specs_only_where_that_changes_nothing(tmp_path):
    features = {"image": tio.Image(size=4, channels_last=True)}
    images = ConcatDataset([tio.TFRecordDataset(photos(tmp_path, 4, []), features)])
    assert next(iter(tio.Loader(images, 2)))["image"].is_contiguous()
    numbers = ConcatDataset([tio.TFRecordDataset(numbered(tmp_path, [2]), ID)])
    assert list(tio.Loader(numbers, 2, collate_fn=lambda s: (type(s), type(s[0])))) == [
        (list, dict)
    ]
    assert set(map(type, tio.Loader(numbers))) == {dict}


def test_payloads_reach_a_collator_as_a_real_list(tmp_path):
    dataset = tio.TFRecordDataset(write(tmp_path / "data", [b"a", b"b"]), bytes)
    assert [(type(batch), batch) for batch in DataLoader(dataset, 2)] == [(list, [b"a", b"b"])]
