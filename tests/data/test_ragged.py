import pytest
import torch

import torchrec_io as tio
from tests.support import plain


@pytest.fixture
def rows():
    return tio.Ragged(torch.tensor([[1, 2], [3, 4], [5, 6]]), torch.tensor([0, 2, 2, 3]))


def test_rows_are_indexed_like_a_list(rows):
    expected = [[[1, 2], [3, 4]], [], [[5, 6]]]
    assert (len(rows), rows.lengths.tolist(), plain(rows)) == (3, [2, 0, 1], expected)
    for index in (0, -1, 1, slice(1, None), slice(2, 1)):
        assert plain(rows[index]) == expected[index]
    with pytest.raises(IndexError):
        rows[3]


@pytest.mark.parametrize("dtype", [torch.int64, torch.uint16, torch.bfloat16])
def test_padding_follows_each_row(rows, dtype):
    padded = rows.to(dtype).to_padded(9)
    assert padded.dtype == dtype
    assert padded.tolist() == [[[1, 2], [3, 4]], [[9, 9], [9, 9]], [[5, 6], [9, 9]]]


def test_it_converts_to_torchs_own_layouts(rows):
    assert torch.equal(rows.to_sparse().to_dense(), rows.to_padded())
    assert plain(list(rows.to_nested().unbind())) == plain(rows)
    moved = rows.to("meta", torch.float32)
    assert (moved.values.dtype, moved.offsets.dtype, moved.offsets.is_meta) == (
        torch.float32,
        torch.int64,
        True,
    )
