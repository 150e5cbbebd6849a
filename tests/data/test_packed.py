"""`Packed`, against plain Python."""

import json
import pickle
import tempfile
from collections import Counter
from itertools import islice
from pathlib import Path

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from torch.utils.data import DataLoader, Subset

import torchrec_io as tio
from tests.support import example, flip, floats, ints, plain, strings, write
from torchrec_io.plan.packing import BestFit

FEATURES = {"ids": tio.VarLen("int64"), "weights": tio.VarLen("float32")}
EOS, PAD = {"ids": -2, "weights": 0.5}, {"ids": -1}
LENGTHS = st.lists(st.sampled_from([0, 0, 1, 2, 3, 4, 5, 7, 8, 9, 16, 23]), max_size=25)


def tokens(record, length):
    return [100 * record + place for place in range(length)]


def documents(folder, lengths, compression=None, **options):
    """Write two shards, in which each token tells its record and its place."""
    lists = [tokens(*each) for each in enumerate(lengths)]
    payloads = [example(ids=ints(*own), weights=floats(*own)) for own in lists]
    parts = enumerate([payloads[:3], payloads[3:]])
    paths = [write(folder / f"part-{n}", part, compression) for n, part in parts]
    return tio.TFRecordDataset(paths, FEATURES, **options)


def row_of(pieces, size):
    """The row that holds these lists of tokens."""
    ids = [token for piece in pieces for token in piece]
    fill = size - len(ids)
    return {
        "ids": ids + [-1] * fill,
        "weights": [0.5 if token == -2 else token for token in ids] + [0] * fill,
        "segment_ids": [n for n, piece in enumerate(pieces, 1) for _ in piece] + [0] * fill,
        "position_ids": [n for piece in pieces for n in range(len(piece))] + [0] * fill,
    }


def pieces_of(row):
    segments = range(1, max(row["segment_ids"]) + 1)
    return [
        [t for t, s in zip(row["ids"], row["segment_ids"], strict=True) if s == n] for n in segments
    ]


def best_fit(sizes, size):
    """Return the room that is left in each row."""
    rooms = []
    for piece in sorted(filter(None, sizes), reverse=True):
        if not (fitting := [room for room in rooms if room >= piece]):
            rooms.append(size - piece)
        else:
            rooms[rooms.index(min(fitting))] -= piece
    return sorted(rooms)


@settings(max_examples=150)
@given(LENGTHS, st.sampled_from([1, 4, 8, 30]), st.booleans(), st.booleans(), st.randoms())
def test_every_token_comes_once_with_its_segment_and_position(lengths, size, split, has_eos, rng):
    order = rng.sample(range(len(lengths)), rng.randint(len(lengths) // 2, len(lengths)))
    with tempfile.TemporaryDirectory() as folder:
        subset = Subset(documents(Path(folder), lengths), order)
        packed = tio.Packed(subset, size, split=split, eos=EOS if has_eos else None, pad=PAD)
        rows = plain(list(packed))
        shuffled = rng.choices(range(len(rows)), k=5) if rows else []
        if shuffled:
            batch = plain(packed[shuffled])
            assert batch == {name: [rows[n][name] for n in shuffled] for name in batch}
    records = [tokens(n, lengths[n]) + [-2] * has_eos for n in order]
    if split:
        expected, room = [], 0
        for rest in records:
            while rest:
                if not room:
                    expected.append([])
                expected[-1].append(piece := rest[: room or size])
                rest, room = rest[len(piece) :], (room or size) - len(piece)
        assert rows == [row_of(pieces, size) for pieces in expected]
        return
    assert rows == [row_of(pieces_of(row), size) for row in rows]
    cut = [own[at : at + size] for own in records for at in range(0, len(own), size)]
    assert sorted(piece for row in rows for piece in pieces_of(row)) == sorted(cut)
    assert sorted(row["ids"].count(-1) for row in rows) == best_fit(map(len, cut), size)


def test_best_fit_wastes_little_on_documents_of_natural_lengths():
    lengths = np.random.default_rng(0).lognormal(np.log(350), 1.2, 20_000).astype(np.int32)
    rows = BestFit(lengths, 1024)
    pieces = rows.pieces(np.arange(rows.rows))
    assert np.array_equal(np.bincount(pieces.records, pieces.counts, len(lengths)), lengths)
    assert np.bincount(pieces.owners, pieces.counts).max() == 1024
    assert lengths.sum() > 0.99 * 1024 * rows.rows


@pytest.mark.parametrize("split", [True, False])
@pytest.mark.parametrize("compression", [None, "GZIP"])
def test_rows_shuffle_and_resume_on_other_ranks(tmp_path, engine, compression, split):
    packed = tio.Packed(documents(tmp_path, range(20), compression), 8, split=split, pad=PAD)

    def seen(loaders, steps=None):
        batches = [batch for loader in loaders for batch in islice(loader, steps)]
        return [token for batch in batches for token in batch["ids"].flatten().tolist()]

    def job(ranks):
        options = {"shuffle": True, "world_size": ranks, "balance": "none"}
        return [tio.Loader(packed, 3, rank=rank, **options) for rank in range(ranks)]

    first = seen(savers := job(2), 2)
    for loader in (loaders := job(3)):
        loader.load_state_dict(json.loads(json.dumps(savers[0].state_dict())))
    counts = Counter(first + seen(loaders))
    del counts[-1]
    assert counts == Counter(token for n in range(20) for token in tokens(n, n))


def test_spawned_workers_share_the_tables_and_a_pickle_has_its_own(tmp_path):
    packed = tio.Packed(Subset(documents(tmp_path, range(9)), range(1, 9)), 8, split=False)
    expected = plain(list(DataLoader(packed, 2)))
    loader = DataLoader(packed, 2, num_workers=1, multiprocessing_context="forkserver")
    assert plain(list(loader)) == expected
    assert packed._shared["_rows"]._by_size._tensor.is_shared()
    assert plain(list(DataLoader(pickle.loads(pickle.dumps(packed)), 2))) == expected


def test_a_mixtures_weights_count_tokens_and_a_transform_gets_rows(tmp_path):
    short, long = documents(tmp_path / "a", [2] * 40), documents(tmp_path / "b", [32] * 5)
    rows = [
        tio.Packed(each, 8, transform=lambda row, n=n: row | {"source": n})
        for n, each in enumerate([short, long])
    ]
    batch = next(iter(tio.Loader(tio.Mixture(rows, [3, 1], stop="never"), 40)))
    assert batch["ids"].shape == (40, 8) and abs(int(batch["source"].sum()) - 10) <= 1


def test_items_may_have_a_shape_any_dtype_and_a_group(tmp_path):
    payloads = [
        example({"a/xy": ints(*range(2 * n)), "word": strings(*[b"w"] * n)}) for n in (1, 2)
    ]
    features = {"a": {"xy": tio.VarLen("uint8", (2,))}, "word": tio.VarLen(tio.Hash(1))}
    dataset = tio.TFRecordDataset(write(tmp_path / "part", payloads), features)
    row = tio.Packed(dataset, 6, eos={"a/xy": 9, "word": 5}, pad=7)[0]
    assert row["a"]["xy"].dtype is torch.uint8 and row["word"].tolist() == [0, 5, 0, 0, 5, 7]
    assert row["a"]["xy"].tolist() == [[0, 1], [9, 9], [0, 1], [2, 3], [9, 9], [7, 7]]


def test_a_row_with_a_damaged_record_is_an_error_or_is_replaced(tmp_path):
    paths = documents(tmp_path, [4] * 6).files
    flip(Path(paths[1]), 20)
    with pytest.raises(tio.CorruptRecordError, match="part-1, record 0"):
        tio.Packed(tio.TFRecordDataset(paths, FEATURES), 4)
    packed = tio.Packed(tio.TFRecordDataset(paths, FEATURES, on_error="replace"), 4)
    assert [row["ids"][0].item() for row in packed] == [0, 100, 200, 400, 500]


def test_features_of_unequal_length_name_their_record(tmp_path):
    payloads = [example(ids=ints(1, 2), weights=floats(*[1] * n)) for n in (2, 3)]
    packed = tio.Packed(tio.TFRecordDataset(write(tmp_path / "part", payloads), FEATURES), 2)
    assert packed[0]["ids"].tolist() == [1, 2]
    with pytest.raises(
        tio.FeatureError, match=r'record 1 .*"weights" has 3 items, but "ids" has 2'
    ):
        packed[1]


def test_lengths_that_are_out_of_date_give_no_wrong_row(tmp_path):
    packed = tio.Packed(documents(tmp_path, [3, 5]), 8)
    packed._rows._bounds[1] = 4
    with pytest.raises(tio.FeatureError, match=r"record 0 .* another length than its index"):
        packed[0]


@pytest.mark.parametrize(
    ("features", "options", "message"),
    [
        ({"ids": tio.Fixed("int64")}, {}, r'"ids" is Fixed.* cannot be packed'),
        ({"ids": tio.VarLen(bytes)}, {}, "cannot be packed"),
        (bytes, {}, "needs features="),
        ({"position_ids": tio.VarLen("int64", key="ids")}, {}, "adds"),
        (FEATURES, {"length": 0}, "length must be a positive integer"),
        (FEATURES, {"eos": {"ids": 1}}, 'Bad eos for "weights": it has none'),
        (FEATURES, {"length": None}, "length must be a positive integer, not None"),
        (FEATURES, {"pad": {"ids": [1, 2]}}, 'Bad pad for "ids"'),
        (FEATURES, {"pad": {"idz": 1}}, 'Did you mean "ids"'),
        ({"ids": tio.VarLen("uint8")}, {"eos": 300}, "300 does not fit uint8"),
    ],
)
def test_what_cannot_be_packed_is_refused(tmp_path, features, options, message):
    dataset = tio.TFRecordDataset(documents(tmp_path, [1]).files, features)
    with pytest.raises((TypeError, ValueError), match=message):
        tio.Packed(dataset, **{"length": 4} | options)


@pytest.mark.parametrize("other", [{"length": 9}, {"split": False}, {"eos": 2}])
def test_a_state_from_another_packing_is_refused(tmp_path, other):
    dataset, options = documents(tmp_path, range(9)), {"length": 8, "eos": 1}
    state = tio.Loader(tio.Packed(dataset, **options), 2).state_dict()
    with pytest.raises(ValueError, match="another Subset, packing"):
        tio.Loader(tio.Packed(dataset, **options | other), 2).load_state_dict(state)
